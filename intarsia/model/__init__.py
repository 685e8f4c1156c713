"""Models as pure functions over weight trees, and their loading. Internal."""
