"""A runner loads one candidate and is thrown away. Nothing that it says is believed unchecked."""
