"""Takes a cell or a command from its request to its end.

`submitter` admits it, `scheduler` waits for any approver, and `runner` picks one of three paths: plain
`delivery`, a `dry_run`, or a `rollback`. Whatever happens on the way, the job ends with a status.
"""
