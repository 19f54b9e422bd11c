"""`Model`: lessons, predictions and scores on users' own data."""
