"""Volumes and shared folders: files on the host's disk that sessions mount, and that outlast them."""
