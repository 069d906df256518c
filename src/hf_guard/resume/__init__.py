"""The resume guard."""
