"""What projects and their users have used, as the host measures it. Nothing here believes a sandbox."""
