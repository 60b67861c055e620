"""Measurements of speed and memory, each against a peer in the same run. docs/performance.md has the figures."""
