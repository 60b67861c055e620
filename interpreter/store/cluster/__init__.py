"""A cluster's two stores: its tables in PostgreSQL, and its objects. It needs the `cluster` extra.

Functions that take a connection run in the caller's transaction. All times of leases and of collection are
PostgreSQL's own, so the nodes' clocks need not agree.
"""
