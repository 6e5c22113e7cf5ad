"""Measuring how the gradient flows through the layers, on the steps that are traced in full.

`recorder` turns events into the `log`, which the rules judge and the reports draw.
"""
