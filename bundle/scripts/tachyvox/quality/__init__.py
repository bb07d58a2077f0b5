"""Says how far a prediction can be trusted: the parts that serve every task."""
