"""Methods whose readout is solved exactly."""
