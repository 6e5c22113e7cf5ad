"""What is known of this process's checked extensions. It is apart so that asking imports nothing that builds them."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .build import Built

libraries: list["Built"] = []
operators: set[str] = set()  # those that they define
notes: list[str] = []  # on extensions that were wanted with checks, and could not be built so
