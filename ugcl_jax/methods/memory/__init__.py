"""Stored examples: buffers, and the choice of what they keep."""
