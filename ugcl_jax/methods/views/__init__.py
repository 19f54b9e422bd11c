"""The default learner: several cheap views of an item, mixed by leave-one-out validation."""
