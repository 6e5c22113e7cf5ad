"""Hooks into torch, through which we hear of Functions, custom ops, collectives and the compiler."""
