"""Each part has `measure`, which adds the trials that are missing, and `rows`, for the table."""
