"""Decoding pictures, and drawing on them."""
