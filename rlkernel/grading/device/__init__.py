"""What judge and runner both need of a device: shared memory, a clock, and one way to load and call a model."""
