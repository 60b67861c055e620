"""What every Python of the user's runs as it starts, to make up for what gVisor lacks.

The folder is on PYTHONPATH. A user may install another Python, so these run on 3.8 and later.
"""
