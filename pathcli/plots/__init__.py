"""Previews and curves."""
