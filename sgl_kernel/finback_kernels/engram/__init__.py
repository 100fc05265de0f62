"""Engram, V4.1's tables of hashed n-grams."""
