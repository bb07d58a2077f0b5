"""Measures a dataset, and holds the rules of planning that the tasks share."""
