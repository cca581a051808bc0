"""Live A/B experiments: the assignment of callers to arms, shadow arms, and their metrics."""
