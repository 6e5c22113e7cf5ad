"""Plain helpers for tensors, dtypes, nested containers, generators and source lines. They know nothing of checks."""
