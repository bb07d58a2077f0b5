"""Changes training samples at random, and undersamples k-space. Parameters are drawn first, and applied apart."""
