"""Learners: the contract, their parts and the recipes by name."""
