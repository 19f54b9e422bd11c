"""Featurisers: from atoms, boxes and text to columns of numbers."""
