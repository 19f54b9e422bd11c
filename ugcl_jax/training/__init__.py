"""Training as pure functions: data on the device, the step, and the scans over tasks."""
