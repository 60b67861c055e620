"""Small helpers that the server and the SDK may both use.

Nothing here knows of sessions or HTTP, or imports any of the project but `errors`.
"""
