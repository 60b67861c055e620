"""Control of a session's sandbox: getting one, sharing it, reading its journal, and noticing its loss."""
