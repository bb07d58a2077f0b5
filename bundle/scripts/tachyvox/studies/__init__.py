"""What takes several runs to answer: cross-validation, and the comparison of results."""
