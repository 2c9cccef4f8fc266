"""What one large request costs the streams beside it, and what a full queue holds."""
