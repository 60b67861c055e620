"""What outlives the server: sessions, their jobs and their event logs. It treats documents as opaque."""
