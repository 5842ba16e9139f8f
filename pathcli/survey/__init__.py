"""All that is decided about a slide before its nuclei."""
