"""The Python functions that join several layers."""
