"""The Translate RPC: from texts to decode requests, and from their results to a response."""
