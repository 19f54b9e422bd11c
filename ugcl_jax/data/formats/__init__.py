"""A reader for each format, and the converters of Python objects."""
