"""Batches: many one-shot runs, which the server works through with no client waiting.

A batch is a document in the registry, so every node knows of it and none polls while there is none. Its runs
are rows, which nodes claim one at a time. Each is run as /v1/run would, under an Idempotency-Key of its own.
So any node may try any run at any time, and the key alone keeps its code from running twice.
"""
