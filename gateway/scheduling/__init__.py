"""Decisions only: events and the time go in, effects come out."""
