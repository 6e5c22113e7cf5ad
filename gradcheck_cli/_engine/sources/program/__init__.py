"""Calls from a running program, checked once a backward pass has reached them."""
