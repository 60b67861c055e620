"""What time and memory pressure do to a session, unasked."""
