"""Images at the door: files and URLs to pictures, and pictures or embeddings to the pieces of a prompt."""
