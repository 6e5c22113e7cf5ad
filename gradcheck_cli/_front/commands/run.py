"""`run`, and `list` with targets, which loads them as `run` does and stops there."""

import math
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..._model.options import Options
from ..._model.records import Result
from ..._model.settings import UsageError
from ..._report import text
from ..._report.page import Page
from ..._wire.messages import Source
from ..request import config, inputs, outputs, targets
from ..request.flags import merge_options, parse_flags
from ..supervise.pool import WorkerPool
from ..supervise.signals import Signals
from . import terminal
from .errors import COULD_NOT_RUN, USER_ERRORS, describe
from .reporting import build_report, publish

REFRESH = 0.2  # seconds
NO_TARGET = """\
name a target: a case file, a folder, or a bundled op such as psroi

`gradcheck-cli list` shows the bundled ones. To make a bare `gradcheck-cli run` your gate, add to pyproject.toml:

    [tool.gradcheck-cli]
    targets = ["tests/gradients"]"""


def run(flags: Mapping[str, object], specs: Sequence[str], *, verbose: bool) -> int:
    """Check the cases of the targets, write the reports, and return the exit status."""
    given, found, here = parse_flags(flags), config.find(Path.cwd()), Path.cwd()
    options = merge_options(_defaults(found.values, given), given)
    if not options.targets:
        raise UsageError(NO_TARGET)
    arguments = inputs.parse_all(specs, options.case_limits().memory or math.inf)
    sources = targets.resolve(options.targets, arguments, here if "targets" in given else found.folder)
    destinations = outputs.plan(options.output, options.format, here if "output" in given else found.folder)
    with Signals() as signals:
        started = time.perf_counter()
        pool = _execute(sources, options, signals, list_only=False)
        results = pool.results()
        if pool.error and not results:
            raise pool.error
        problems = _problems(pool, results, options)
        if problems and not results and not signals.number:
            raise UsageError("\n".join(problems))
        waivers = _waivers_that_must_match(options, given)
        report = build_report(results, options, [job.worker for job in pool.jobs], waivers, signals)
        report = replace(report, seconds=time.perf_counter() - started, errors=tuple(problems), verbose=verbose)
        return publish(report, destinations, bool(options.output), signals, _bugs(pool))


def _defaults(configured: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """The configured values that still apply. --format or --output replaces both, since they make one choice."""
    if "format" in given or "output" in given:
        return {key: value for key, value in configured.items() if key not in ("format", "output")}
    return dict(configured)


def _waivers_that_must_match(options: Options, given: Mapping[str, Any]) -> Sequence[str]:
    """The waivers to report if nothing uses them. Only a run of all that one was written for can call it unused."""
    if options.shard:
        return ()
    if "targets" in given or options.keyword:
        on_the_command_line: Sequence[str] = given.get("ignore", ())
        return on_the_command_line
    return options.ignore


def _problems(pool: WorkerPool, results: Sequence[Result], options: Options) -> list[str]:
    """Why some of what was asked for was not checked, as far as the user can mend it."""
    problems = pool.problems()
    if isinstance(pool.error, USER_ERRORS):
        problems.append(describe(pool.error))
    if results and not options.shard and all(result.verdict == "skipped" for result in results):
        problems.append("every case is skipped, so nothing was checked")
    return problems


def _bugs(pool: WorkerPool) -> list[str]:
    """The tracebacks of our own errors."""
    bugs = [bug for job in pool.jobs for bug in job.bugs]
    if pool.error and not isinstance(pool.error, USER_ERRORS):
        bugs.append(describe(pool.error))
    return bugs


def list_cases(names: Sequence[str], keyword: str | None) -> int:
    options = merge_options(config.find(Path.cwd()).values, parse_flags({"keyword": keyword}))
    with Signals() as signals:
        pool = _execute(targets.resolve(names, (), Path.cwd()), options, signals, list_only=True)
    if pool.error:
        raise pool.error
    page = Page()
    for queue in pool.queues:
        for name in queue.chosen:
            page.line((f"{queue.source.label}::{name}", ""))
    terminal.show(page, sys.stdout)
    failures, problems = pool.results(), pool.problems()
    for failure in failures:
        terminal.emit(sys.stderr, text.render_result(failure) + "\n")
    for problem in problems:
        terminal.print_error(problem)
    if signals.number:
        return 128 + signals.number
    if failures:
        return 1
    return COULD_NOT_RUN if problems else 0


def _execute(sources: Sequence[Source], options: Options, signals: Signals, *, list_only: bool) -> WorkerPool:
    pool = WorkerPool(sources, options, signals.stop, list_only=list_only)
    signals.workers = [job.worker for job in pool.jobs]
    pool.start()
    try:
        with terminal.progress() as update:
            while not pool.wait(REFRESH):
                update(pool.done, pool.total, pool.activity)
    except BaseException:
        signals.stop.set()
        raise
    return pool
