"""What we assume of torch and Triton beyond their public APIs, and the refusal if that no longer holds.

`capabilities` is the table of it all, and `patching` the one way to replace what is theirs.
"""
