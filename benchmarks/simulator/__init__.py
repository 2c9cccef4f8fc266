"""Discrete events around the real scheduler: simulated engines, devices and users."""
