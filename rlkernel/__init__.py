"""Reinforcement-learning data for models that write GPU kernels."""
