"""Assembles the layers into a running server, or into the checks of `cellblock doctor`."""
