"""Gets cases to the network: the split, the cache, datasets, the sampler and the loaders."""
