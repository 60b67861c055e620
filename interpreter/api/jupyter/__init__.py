"""Jupyter Server's REST API and its kernels' WebSocket.

A request reaches only the sessions of its `JupyterScope`. Unknown fields are ignored, not refused.
"""
