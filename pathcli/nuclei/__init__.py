"""The table of nuclei: reading, writing, matching and drawing it."""
