"""The mesh guard."""
