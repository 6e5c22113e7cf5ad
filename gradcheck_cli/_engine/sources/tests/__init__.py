"""Calls from a project's tests, checked as soon as they have returned."""
