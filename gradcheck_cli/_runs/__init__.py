"""What is recorded of a training run, its file, and the verdict on two such runs. It needs NumPy, and no torch."""
