"""The routes that answer with embeddings or scores, and generate nothing."""
