"""Runs networks: the trainer, the evaluator, checkpoints, precision and parallelism."""
