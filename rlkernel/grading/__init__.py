"""Builds, checks and times kernels. Knows nothing of language models, datasets or Hydra."""
