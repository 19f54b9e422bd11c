"""Graphs on the host and padded batches on the device."""
