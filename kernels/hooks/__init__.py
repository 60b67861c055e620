"""The built-in kernels: ipykernel, with the faults cured that would lose output or hang a cell."""
