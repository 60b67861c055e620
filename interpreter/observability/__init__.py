"""What the server tells its operator: log lines, Prometheus metrics and OpenTelemetry spans."""
