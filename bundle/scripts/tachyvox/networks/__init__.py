"""Defines the networks and their losses, and builds and vets the network that a plan names."""
