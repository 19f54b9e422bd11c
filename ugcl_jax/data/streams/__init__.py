"""Splits, and streams of tasks."""
