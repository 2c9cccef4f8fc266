"""More machines, by way of Ray."""
