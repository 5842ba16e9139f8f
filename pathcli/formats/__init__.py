"""Files to and from tables and shapes."""
