"""The outbound proxy: a sandbox's only way out.

Nothing is looked up before its name is allowed, and nothing is dialled but an address that was judged.
Every request is recorded before it leaves. No secret's value is written to a sandbox or into an error.
"""
