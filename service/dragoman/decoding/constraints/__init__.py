"""Logits processors: length limits, prefixes, required and banned phrases, n-gram bans."""
