"""Starts and stops confined processes that have a byte pipe, and speaks the link over that pipe.

This package is the trust boundary: whatever it hands upward has been bounded and validated.
"""
