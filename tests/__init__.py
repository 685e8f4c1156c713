"""A regular package, so that a stray `tests` package among the installed ones cannot take its place."""
