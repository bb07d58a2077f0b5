"""Trained models: finding and checking their files, opening them, and predicting with them in memory."""
