"""Each maps a slide to a result, and writes nothing."""
