"""Items to vectors: the text and image encoders, their cache, the fusion of sources, and the blend with behaviour."""
