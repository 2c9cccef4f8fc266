"""Metrics, logs and the console."""
