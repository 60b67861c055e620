"""Storage that outlives the server: a database and encrypted blobs.

It treats their documents as opaque. A transaction or a blob is stored whole or not at all, and audit records
are only ever appended.
"""
