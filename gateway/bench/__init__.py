"""`gearshift bench`: measures variants through the same runtime that serves them."""
