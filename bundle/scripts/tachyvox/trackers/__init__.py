"""Sends a run's progress to experiment trackers. Each has its own process, which imports neither torch nor MONAI."""
