"""Patches to other libraries than ipykernel, where code that works in a script would fail in a kernel.

Each module but `import_hook` has one `apply`, which the Python kernel calls when it starts.
"""
