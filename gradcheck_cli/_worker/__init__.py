"""The process that runs users' code. The front shares `channel`, `host`, `messages` and `stacks`: no torch there."""
