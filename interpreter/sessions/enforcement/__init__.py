"""Enforces a project's policy on a session: on its code, its output and its outbound requests."""
