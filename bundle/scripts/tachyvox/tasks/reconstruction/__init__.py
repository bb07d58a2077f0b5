"""MRI reconstruction from undersampled k-space. The unit of work is a slice; scores belong to whole volumes."""
