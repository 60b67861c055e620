"""Jupyter Server's REST API and the WebSockets of its kernels and terminals.

A request reaches only the sessions of its `JupyterScope`. Unknown fields are ignored, not refused.
"""
