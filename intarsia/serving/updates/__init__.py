"""Changes to an engine that is running: pauses and new weights."""
