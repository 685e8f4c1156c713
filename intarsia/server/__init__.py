"""The OpenAI-compatible HTTP server. Internal: its routes are the interface."""
