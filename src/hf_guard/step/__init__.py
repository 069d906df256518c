"""The step guard."""
