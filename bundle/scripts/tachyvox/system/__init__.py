"""Handles the operating system's side of a command: atomic writes, logs, the machine's limits, and signals."""
