"""Timings of advdet, and of peer libraries on the same work."""
