"""What makes many servers one service. PostgreSQL says who owns a session, and an object store holds its saves.

A session has at most one owner. Only a node that holds its lease runs code, and a write to the directory
counts only at the epoch of the owner's claim.
"""
