"""The batch guard."""
