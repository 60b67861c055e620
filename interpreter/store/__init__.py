"""What outlives the server: a database and encrypted blobs. It treats their documents as opaque."""
