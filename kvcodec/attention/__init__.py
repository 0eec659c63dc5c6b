"""Quantised caches, and attention over them."""
