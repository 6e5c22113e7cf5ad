"""A call that can be repeated with fresh values, state and randomness, and what its first run showed.

Others use `Subject`, `observe` for the first run, `Part` for what a check looks at, and `held` to keep ops constant.
"""
