"""The commands: what they print, and their exit status.

For the entry points: `run`, `diagnose`, `explain`, `pytest_items.Plugin`, `early.before_options`,
`errors.print_failure` and `reporting.version`. Nothing is imported here, so that each command loads only what it needs.
"""
