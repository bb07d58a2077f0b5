"""Dice on whole scans after equal minutes of training: tachyvox, tuned MONAI, and any script of yours."""
