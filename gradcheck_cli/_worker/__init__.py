"""The process that runs users' code. The front shares `channel`, `messages` and `stacks`, which need no torch."""
