"""The top layer, which assembles the others into a running server or the checks of `cellblock doctor`."""
