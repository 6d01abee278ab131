"""A generative retriever that judges IDs by how well they recommend, and the baselines beside it."""
