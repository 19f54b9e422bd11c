"""What an item is, and so how it is fed, gathered, stored and hashed."""
