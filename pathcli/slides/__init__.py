"""Pixels in: opening a slide, its pixel size, its tissue and its tiles."""
