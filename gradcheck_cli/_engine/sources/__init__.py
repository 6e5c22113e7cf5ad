"""The ways in: a case, a running program and a test session. Each produces calls for the one runner."""
