"""Jupyter Server's REST API and its kernels' WebSocket."""
