"""Trains a policy, and rewards the completions of other trainers."""
