"""The default learner for the nodes of one graph."""
