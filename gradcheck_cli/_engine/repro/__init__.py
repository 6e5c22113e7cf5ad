"""Writing a failure as a case file that repeats it."""
