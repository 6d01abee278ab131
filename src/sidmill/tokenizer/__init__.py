"""The core: the RQ-VAE and RQ-k-means, and IDs that are unique and stable."""
