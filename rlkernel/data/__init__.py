"""What a run keeps: the journal, and the rows and the dataset that are derived from it."""
