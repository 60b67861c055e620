"""A session's memory and files, out of its sandbox and into another. A save never ends its sandbox."""
