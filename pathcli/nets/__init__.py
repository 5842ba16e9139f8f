"""Torch modules and their losses, with no I/O."""
