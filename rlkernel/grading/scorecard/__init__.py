"""Kernels with known right results, which test a grader from the outside."""
