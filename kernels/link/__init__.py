"""The link: many flow-controlled channels over one byte pipe. The same code serves both ends.

`frames`, `handshake`, `multiplexer` and `records` do no I/O, and every buffer in them is bounded.
A `ProtocolError` is always the peer's fault. docs/reference/link.md describes the wire format.
"""
