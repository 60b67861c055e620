"""The native API, under /v1.

An endpoint's name is its OpenAPI operationId, and so is public. Its docstring is the operation's summary.
"""
