"""The Python SDK, and on top of it the MCP bridge for stdio, the Inspect provider and JupyterLab's extension.

It talks to a server over HTTP only, as any other client would, and imports nothing of the project but
`errors`, `models` and `common`. Each method is written once, as async, and `sync` wraps it.
"""
