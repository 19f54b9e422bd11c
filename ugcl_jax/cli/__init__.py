"""The `ugcl` command: argument parsing and printing."""
