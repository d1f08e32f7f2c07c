"""The command line: the only part of rlkernel that knows Hydra or prints."""
