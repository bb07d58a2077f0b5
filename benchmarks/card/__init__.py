"""The parts of `benchmarks/gpu.py`. Each runs in a process of its own, and returns its figures."""
