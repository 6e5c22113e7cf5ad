"""A module whose attribute a Function counts in."""

total = 0.0
