"""The server's logs, Prometheus metrics and OpenTelemetry spans.

Logs hold no credentials. Metrics and spans hold no code, outputs, names or URL paths.
"""
