"""Reads and writes files: images, k-space, tables and documents."""
