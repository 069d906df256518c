"""What several guards need to know about torch. No check lives here."""
