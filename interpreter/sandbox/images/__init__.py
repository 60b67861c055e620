"""Images: immutable root filesystems, named by digest, and the recipes that they are built from.

An image's name is written only after its files are on the disk. Nothing of an imported image runs on the
host, and no link in one is followed out of its root.
"""
