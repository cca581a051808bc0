"""What clients and the server share: status codes, error details and message formatting."""
