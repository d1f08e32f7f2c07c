"""Confines and supervises untrusted processes, without root or containers. docs/sandbox.md says what it stops."""
