"""The outbound HTTP proxy, which is a sandbox's only way to the network.

No name is resolved before it is allowed, and no address is dialled unless it was checked.
Every request is recorded before it leaves. No secret's value is written to a sandbox or into an error.
"""
