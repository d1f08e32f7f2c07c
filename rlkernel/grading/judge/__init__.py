"""The judge owns the reference, its inputs, the truth and the baseline. It never loads a candidate."""
