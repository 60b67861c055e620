"""Work on folders that untrusted code may change at any moment.

The supervisor uses this in a sandbox, and the server on volumes. It needs only the standard library. Whatever
is below a folder is reached by one name from an open descriptor, so no swap of a link can redirect it.

Long work is a generator, which yields wherever it may be paused or abandoned. Failures are `OSError`s whose
`strerror` may be shown to a client.
"""
