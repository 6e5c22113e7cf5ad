"""The checks of `gradcheck-cli run` and `diagnose`, in the calling process."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ._model.case import Case
from ._model.records import Outcome, Result
from ._model.settings import UsageError

if TYPE_CHECKING:
    from ._model.options import Options


class _PrintableResult(Result):
    """Shows itself as its report, at a prompt and in a notebook."""

    def __repr__(self) -> str:
        from ._report import text

        return text.render_result(self)

    def _repr_html_(self) -> str:
        from ._report import flow_plots
        from ._report.escaping import html_text

        plots = flow_plots.render(self.flow, self.findings) if self.flow else ""
        return f"<pre>{html_text(repr(replace(self, flow=None)))}</pre>{plots}"

    def __bool__(self) -> bool:
        """So that `assert check(...)`, the habit from `torch.autograd.gradcheck`, cannot pass by accident."""
        return self.verdict == "pass"


def check(
    fn: Callable[..., Any] | Case,
    args: Any = (),
    *,
    kwargs: Mapping[str, Any] | None = None,
    reference: Callable[..., Any] | None = None,
    order: int = 1,
    ignore: Sequence[str] = (),
    assume: Sequence[str] = (),
    device: str = "cpu",
    dtype: object = None,
    seed: int = 0,
    strict: bool = False,
    compile: str | None = None,
    search: bool = False,
    search_budget: int | None = None,
) -> Result:
    """Check the gradient of `fn` at `args`. The result prints as its report, and is true only if it passed.

    The arguments up to `assume` are those of `Case`, and a `Case` may stand in for `fn`, `args`, `kwargs` and
    `reference`. The others mean what the options of `gradcheck-cli run` do. It runs in this process,
    where nothing stops a crash or a hang, unless other threads are running: it then runs in a process apart.

    Raises:
        ValueError: an option is malformed, or there is no such device.
    """
    from . import _engine
    from ._model.options import Options, parse_options
    from ._model.verdicts import make_result

    if isinstance(fn, Case) and (kwargs or reference or not (isinstance(args, tuple) and not args)):
        raise ValueError("a Case holds its own args, kwargs and reference")
    values = {"order": order, "device": str(device), "dtype": dtype and str(dtype), "seed": seed, "strict": strict}
    values |= {"search": search, "search_budget": search_budget, "assume": assume}
    try:
        options = Options(**parse_options({**values, "compile": compile}, str))
        waivers = parse_options({"ignore": ignore}, str).get("ignore", ())
        case = fn if isinstance(fn, Case) else Case(fn, args, kwargs=kwargs or {}, reference=reference)
        case = replace(case, ignore=(*case.ignore, *waivers)) if waivers else case
        name, started = _name(case.fn), time.perf_counter()
        outcome = _engine.examine_in_program(case, name, options.settings(None))
    except UsageError as error:
        raise ValueError(str(error)) from None
    result = make_result(outcome, options, id=name, file="", name=name, seconds=time.perf_counter() - started)
    return _PrintableResult(**vars(result))


def assert_gradients(fn: Callable[..., Any] | Case, args: Any = (), **options: Any) -> None:
    """Like `check`, but raise `AssertionError` with the text report unless the verdict is pass."""
    __tracebackhide__ = True
    result = check(fn, args, **options)
    if result.verdict != "pass":
        raise AssertionError(repr(result))


class Watched:
    """What `watch` gives its `with` statement."""

    _result: Result | None = None

    @property
    def result(self) -> Result:
        """The verdict on the block, once it has ended."""
        if self._result is None:
            raise RuntimeError("there is no result until the `with` block has ended")
        return self._result

    def __bool__(self) -> bool:
        """So that `assert watched` cannot pass by accident."""
        return bool(self.result)


def watch(
    *,
    steps: int | None = None,
    ignore: Sequence[str] = (),
    assume: Sequence[str] = (),
    strict: bool = False,
    seed: int | None = None,
) -> contextlib.AbstractContextManager[Watched]:
    """Watch the training in a `with` block, as `gradcheck-cli diagnose` watches a script, and then show the report.

    The block is left early after `steps` optimiser steps, or before a step on a NaN. An error that it raises is
    diagnosed and then goes on its way. A finding raises nothing: in a test, assert `watched.result`. The generators
    are left alone unless a `seed` is given.

    Raises:
        ValueError: an option is malformed.
    """
    from ._model.options import Options, parse_options

    values = {"steps": steps, "ignore": ignore, "assume": assume, "strict": strict, "seed": seed}
    try:
        options = Options(**parse_options(values, str))
    except UsageError as error:
        raise ValueError(str(error)) from None
    return _watching(options, sys._getframe(1).f_code.co_filename, seeds=seed is not None)


@contextlib.contextmanager
def _watching(options: "Options", file: str, *, seeds: bool) -> Iterator[Watched]:
    from . import _engine
    from ._front.commands import notebook
    from ._model.verdicts import make_result

    watched, started = Watched(), time.perf_counter()

    def finished(outcome: Outcome) -> None:
        seconds = time.perf_counter() - started
        result = make_result(outcome, options, id="watch", file=file, name="watch", seconds=seconds)
        watched._result = _PrintableResult(**vars(notebook.with_cell_names(result)))
        notebook.show(watched.result)

    with _engine.watching(options.settings(None), finished, seeds=seeds):
        yield watched


def _name(fn: object) -> str:
    owner = getattr(fn, "__self__", None)
    if isinstance(owner, type):  # the `apply` of an autograd Function
        return owner.__name__
    return getattr(fn, "__name__", type(fn).__name__)
