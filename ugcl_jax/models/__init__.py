"""Pure init and apply pairs: trained networks and untrained encoders."""
