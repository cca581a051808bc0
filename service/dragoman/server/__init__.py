"""The gRPC and HTTP transports over the pipeline, with authentication, health and lifecycle."""
