"""The access log, the log handler and OpenTelemetry tracing."""
