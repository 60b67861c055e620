"""Access control and policy: roles, tokens, projects, quotas, code guards, masks, secrets and egress rules.

A change to a project, token or secret is stored with its audit record before it takes effect. Projects'
tokens are stored only as hashes, and secrets only encrypted. Nothing here knows a web server or a sandbox.
"""
