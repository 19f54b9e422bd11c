"""Users' tables: from bytes to cells, columns and numbers."""
