"""The core: sessions, and the cells and commands that run in them. It knows no web server and no backend.

Two rules make a server's death harmless. An entry of a sandbox's journal is applied without awaiting, so
its effects and the journal's position are stored in one transaction. And nothing is shown to a client or
sent to a sandbox before it is stored.

`manager` is the way in, and `assembly` shows how a session's parts fit together. A part calls only parts in
lower layers, and is never handed a callback into a higher one.
"""
