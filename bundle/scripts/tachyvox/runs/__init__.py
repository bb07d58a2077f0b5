"""What commands keep on disk: a run's folder and checkpoint, the rules for resuming it, and predictions."""
