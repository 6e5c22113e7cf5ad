"""Declarations: `KIND:NAME`, by which the user says what a backward may assume."""

import fnmatch
from collections.abc import Iterable, Sequence
from typing import Literal, get_args

from .wording import nearest_or_all

AssumptionKind = Literal["symmetric", "unused", "equal", "root", "constrained"]
KINDS: tuple[AssumptionKind, ...] = get_args(AssumptionKind)


def parse_declaration(text: str) -> str:
    """Return the declaration without stray spaces, or raise ValueError with what is wrong in it."""
    kind, _, name = (part.strip() for part in text.partition(":"))
    if kind not in KINDS:
        raise ValueError(f"there is no assumption {kind!r}{nearest_or_all(kind, KINDS)}")
    if not name:
        raise ValueError(f"{text!r} names no input or output; write it as in symmetric:Solve.a")
    if "," in name and ":" in name.partition(",")[2]:
        raise ValueError(f"{text!r} holds several assumptions; give each on its own")
    return f"{kind}:{name}"


def declaration(kind: AssumptionKind, functions: Sequence[str], name: str) -> str:
    """Spell the declaration for one input or output. `functions` are the names of its Function, if it has one."""
    return f"{kind}:{functions[-1]}.{name}" if functions else f"{kind}:{name}"


def declares(declarations: Iterable[str], kind: AssumptionKind, functions: Sequence[str], name: str) -> bool:
    """Tell whether one of the declarations covers that input or output, with or without its Function in front."""
    spellings = [name, *(f"{function}.{name}" for function in functions)]
    patterns = [text.partition(":")[2] for text in declarations if text.partition(":")[0] == kind]
    return any(is_named(spelling, pattern) for pattern in patterns for spelling in spellings)


def is_named(name: str, pattern: str) -> bool:
    """Match a name against a glob. Brackets are part of names, and a container stands for all that is in it."""
    literal = pattern.replace("[", "[[]")
    return any(fnmatch.fnmatchcase(name, literal + rest) for rest in ("", "[[]*", ".*"))
