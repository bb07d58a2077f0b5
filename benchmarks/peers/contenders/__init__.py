"""What runs in a process of its own, in the environment that it needs."""
