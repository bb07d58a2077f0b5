"""Sums up scores, and lays them out as tables and HTML pages."""
