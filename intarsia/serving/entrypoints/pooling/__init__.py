"""Turns prompts into embeddings and scores, for Python, the server and tables alike."""
