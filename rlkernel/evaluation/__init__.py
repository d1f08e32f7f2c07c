"""Scores a policy, or kernels already written, on a set of problems."""
