"""The default learner where each item brings its own graph."""
