"""Sandboxes as containers of a Docker engine, with gVisor as their runtime. They cannot be checkpointed."""
