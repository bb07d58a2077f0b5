"""tachyvox beside its peers, on the same data and cores. See README.md."""
