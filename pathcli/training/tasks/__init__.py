"""What each architecture learns from, and its loss."""
