"""Room for a new sandbox, and empty ones made ahead of need. Nothing here belongs to a session."""
