"""`run`, and `list` with targets, which loads them as `run` does and stops there."""

import math
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from ..._model.options import Options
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
    given, found, here = parse_flags(flags), config.find(Path.cwd()), Path.cwd()
    defaults = dict(found.values)
    if "format" in given or "output" in given:
        defaults = {key: value for key, value in defaults.items() if key not in ("format", "output")}
    options = merge_options(defaults, given)
    if not options.targets:
        raise UsageError(NO_TARGET)
    arguments = inputs.parse_all(specs, options.case_limits().memory or math.inf)
    sources = targets.resolve(options.targets, arguments, here if "targets" in given else found.folder)
    destinations = outputs.plan(options.output, options.format, here if "output" in given else found.folder)
    # A waiver can be called unused only by a run of everything that it was written for.
    whole = "targets" not in given and not options.keyword
    waivers = () if options.shard else options.ignore if whole else given.get("ignore", ())
    with Signals() as signals:
        started = time.perf_counter()
        pool = _execute(sources, options, signals, list_only=False)
        results, problems = pool.results(), pool.problems()
        bugs = [bug for job in pool.jobs for bug in job.bugs]
        if pool.error and not results:
            raise pool.error
        if pool.error:
            (problems if isinstance(pool.error, USER_ERRORS) else bugs).append(describe(pool.error))
        if results and not options.shard and all(result.verdict == "skipped" for result in results):
            problems.append("every case is skipped, so nothing was checked")
        if problems and not results and not signals.number:
            raise UsageError("\n".join(problems))
        report = build_report(results, options, [job.worker for job in pool.jobs], waivers, signals)
        report = replace(report, seconds=time.perf_counter() - started, errors=tuple(problems), verbose=verbose)
        return publish(report, destinations, bool(options.output), signals, bugs)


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
    return 128 + signals.number if signals.number else 1 if failures else COULD_NOT_RUN if problems else 0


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
