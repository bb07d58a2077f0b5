"""Hands a model to others: as a MONAI bundle, or as a network for another runtime."""
