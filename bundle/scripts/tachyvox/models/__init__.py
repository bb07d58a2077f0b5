"""Finds, fetches and checks the two files that make a model: its plan and its weights."""
