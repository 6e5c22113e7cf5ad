"""Recording what each module of a model takes, gives and gets back, to find where two passes through it part."""
