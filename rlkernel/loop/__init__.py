"""Repeats collection, training and evaluation."""
