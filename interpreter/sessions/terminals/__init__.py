"""A session's terminals. The record lists them; their processes and their output are in the sandbox."""
