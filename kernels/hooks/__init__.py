"""The built-in Python and Bash kernels: ipykernel, patched where it would lose output or hang a cell.

This code runs as the user, in the user's process, so the supervisor trusts none of it. Stored kernelspecs
name `hooks.python_kernel` and `hooks.bash_kernel`, so those modules keep their names.
"""
