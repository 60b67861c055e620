"""Images: immutable root filesystems, named by digest, and the recipes that they are built from."""
