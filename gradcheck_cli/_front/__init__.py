"""The process that the user starts: options, targets, workers and verdicts. It never imports torch or users' code."""
