"""Executions and commands: their states, what is stored of them, and finding them again."""
