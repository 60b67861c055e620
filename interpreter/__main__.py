"""Runs the command as `python -m interpreter`."""

from interpreter.cli import main

main()
