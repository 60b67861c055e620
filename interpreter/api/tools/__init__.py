"""The tools that a model can call. The native API and MCP both serve them."""
