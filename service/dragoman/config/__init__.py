"""Settings, and the fixed limits on a request."""
