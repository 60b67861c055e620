"""What a session and an execution are. Every front door calls this, and it knows none of them.

Two rules make a server's death harmless. An entry of a sandbox's journal is applied without awaiting, so
its effects and the journal's position are stored in one transaction. And nothing is shown to a client or
sent to a sandbox before it is stored.
"""
