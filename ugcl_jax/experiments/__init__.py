"""The task loop, scores, run folders and saved models."""
