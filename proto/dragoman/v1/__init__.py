"""The API: translation.proto, and the code that `make stubs` generates from it."""
