"""Searching among vectors and among IDs: arrays in, arrays out."""
