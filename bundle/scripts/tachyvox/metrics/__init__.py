"""Computes scores from arrays, and the intervals of their means."""
