"""Checking a call that runs on several ranks.

One rank leads each measurement, and the others run their share of every call that it asks for. So each choice that
depends on data or on the clock is made in one place. The ranks talk through torch.distributed's store, and never
through the process groups of the code under test.
"""
