"""File helpers: line reading, atomic writes and the cache directory."""
