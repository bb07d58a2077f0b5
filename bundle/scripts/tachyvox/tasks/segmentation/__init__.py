"""Segmentation of volumes, of their slices, and of pictures. Inside this package a picture is a volume of one slice."""
