"""Where sandboxes come from: admission, the pool, templates, and checkpoints saved as blobs.

All of it is shared by a server's sessions. A sandbox that is handed out is never handed out again.
"""
