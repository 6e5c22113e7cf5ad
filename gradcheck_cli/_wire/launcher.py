"""What torchrun tells the processes that it starts."""

import os


def torchrun_rank() -> int | None:
    """This process's rank, if it is one of several whose launcher holds a store for them."""
    rank, size = (os.environ.get(name, "") for name in ("RANK", "WORLD_SIZE"))
    has_store = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    return int(rank) if has_store and rank.isdecimal() and size.isdecimal() and int(size) > 1 else None
