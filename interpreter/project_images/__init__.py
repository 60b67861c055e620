"""The images that projects pull or upload through the API.

A project's name for an image is a document of the registry, and never a link in the assets folder, which
other servers may share. It is stored only once the image's files are on the disk, and in a cluster's store.
"""
