"""What lets code be root in a sandbox, and still keeps it from the supervisor. No other sandbox imports this.

Root can become any user, and write any file. So ids and modes protect nothing, and three rules do instead:

1. Code runs in a PID namespace below the supervisor's, and no path leads to the supervisor's /proc.
2. A process that the supervisor starts never holds the link or that /proc, even before it runs its program.
3. Once the image can be written, the supervisor loads no more code.
"""
