"""Backups of a data folder: made while its server runs, and restored into an empty one.

A backup is the database at one instant, with every blob that it names. It appears whole or not at all, and so
does what is restored from it.
"""
