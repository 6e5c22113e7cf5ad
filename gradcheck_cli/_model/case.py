"""What a `case_*` function may return."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any


@dataclass(frozen=True, eq=False)
class Case:
    """A function, and the point at which to check its gradient.

    Args:
        fn: a function, a module, or an `autograd.Function` or its `apply`.
        args: its arguments, which may be nested. Tensors that require grad are differentiated,
            and so are the parameters of a module.
        kwargs: its keyword arguments, treated like `args`.
        reference: a trusted function of the same arguments, to compare outputs and gradients with.
        order: 2 checks second derivatives too.
        ignore: findings to waive, each `CODE` or `CODE:NAME`.
        skip: a reason not to run this case.
        keep: the arguments, parameters and attributes that a search leaves as they are, by their names in the report.
        replicated: in a file with `RANKS`, the inputs and outputs that are one value held by every rank, by their
            names in the report or globs of them.
        assume: what the backwards may assume, each `symmetric:NAME`, `unused:NAME`, `equal:NAME`, `root:NAME` or
            `constrained:NAME`.
    """

    fn: Callable[..., Any]
    args: Any = ()
    _: KW_ONLY
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    reference: Callable[..., Any] | None = None
    order: int = 1
    ignore: Sequence[str] = ()
    skip: str | None = None
    keep: Sequence[str] = ()
    replicated: Sequence[str] = ()
    assume: Sequence[str] = ()
