"""Sandbox backends, which run confined processes that have a byte pipe, and the host's side of the link.

This package is the trust boundary: whatever it hands upward has been bounded and validated.
"""
