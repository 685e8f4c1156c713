"""What a span may hold in place of an array of rows."""
