"""The config of a run: its tables, their reading, and changes from the command line."""
