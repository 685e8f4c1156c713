"""The readers that turn the text of a whole call into a name and arguments."""
