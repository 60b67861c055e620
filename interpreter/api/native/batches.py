"""Routes for batches of runs."""

from interpreter.api.routing import Routes

routes = Routes()
