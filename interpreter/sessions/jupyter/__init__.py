"""A session as Jupyter's clients meet it: whole messages, to and from its kernels.

Every request gets exactly one reply and one `idle`, from the kernel or else from here. Unlike events, these
messages are passed on before they are stored.
"""
