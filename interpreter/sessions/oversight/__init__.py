"""A project's policy, applied to a session: to its code, its output and its outbound requests."""
