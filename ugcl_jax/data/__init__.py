"""Readers, featurisers, the catalogue, splits and task streams."""
