"""The search for settings on validation items."""
