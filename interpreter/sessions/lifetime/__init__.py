"""What the passing of time does to a session: freezing, hibernation, expiry and E2B's timeout."""
