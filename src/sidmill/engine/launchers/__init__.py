"""Ways to start the workers of a run: local processes, torchrun and Ray."""
