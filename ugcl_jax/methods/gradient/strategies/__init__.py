"""The strategies of the published methods."""
