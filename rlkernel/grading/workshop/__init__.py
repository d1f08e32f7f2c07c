"""A workshop finds a candidate's builds ahead of time and runs them, without a device."""
