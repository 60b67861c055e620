"""The HTTP and WebSocket APIs: native, Jupyter, MCP, E2B, SandboxFusion and the console.

Each translates its protocol into calls on `sessions`, and decides nothing itself. None changes a stored
record, or reaches a sandbox or the store except through `sessions`. Every route declares its permission.
"""
