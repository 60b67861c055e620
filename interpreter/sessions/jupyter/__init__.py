"""The Jupyter protocol between a kernel and its clients: whole messages, relayed both ways.

Every request gets exactly one reply and one `idle`, from the kernel or else from here. Unlike events, these
messages are passed on before they are stored.
"""
