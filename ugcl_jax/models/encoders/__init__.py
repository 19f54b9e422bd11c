"""Frozen encoders, and their run over host graphs."""
