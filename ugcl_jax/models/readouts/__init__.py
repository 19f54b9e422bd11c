"""From vectors to scores: the trained head, and exact readouts from moments."""
