"""Mask files: their codes, what the codes mean, and the objects that follow."""
