"""Device readings, and what fits on them."""
