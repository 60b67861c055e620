"""What is stored of a session: its record, its state machine and its event log.

A stored field keeps its first name on disk, as an alias, whatever it is called in the code.
"""
