"""The proxy for TCP rules, each of which leads from a port in a sandbox to one host and port.

The sandbox chooses a rule, and never a host. A name is resolved once for each connection, and only an address
that was checked is dialled. A connection is recorded before it is made, and lasts only while its rule does.
"""
