"""What Python callers use to submit prompts and to follow them."""
