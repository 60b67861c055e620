"""Talks to a server over HTTP, as any other client would."""
