"""What any part may need: files, threads, progress and the journal."""
