"""Jobs, which are executions and commands: their states, what is stored of them, and finding them again.

A job ends exactly once, with a status, and a `finished` event is its last.
"""
