"""Options and display, a file for each command."""
