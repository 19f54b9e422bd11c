"""Trained networks: backbones, and the pooling and head that make them classifiers."""
