"""The proxy for PostgreSQL's protocol, version 3.0, under a TCP rule.

The proxy logs in by itself, and no message of that exchange passes to or from the sandbox. The rule alone
chooses the user and the database. No statement's last byte is sent before its audit record is stored.
"""
