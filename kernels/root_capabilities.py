"""The capabilities in a sandbox with root, on which the host and the supervisor must agree."""

CAPABILITIES = [
    *("CAP_CHOWN", "CAP_DAC_OVERRIDE", "CAP_FOWNER", "CAP_FSETID", "CAP_SETFCAP", "CAP_AUDIT_WRITE"),
    *("CAP_SETUID", "CAP_SETGID", "CAP_KILL", "CAP_NET_BIND_SERVICE", "CAP_SYS_CHROOT"),
]
"""What root has: a Docker container's usual set, without devices and raw sockets."""
SET_UP_CAPABILITIES = ["CAP_SYS_ADMIN", "CAP_SETPCAP"]
"""What the supervisor needs besides, until it has set the sandbox up."""
