"""What `run` and `diagnose` end with: the report, its destinations and the exit status."""

import sys
from collections.abc import Iterable, Sequence
from importlib import metadata

from ..._model.options import Options
from ..._model.paths import shown
from ..._model.records import Finding, Result
from ..._model.waivers import is_used, unused_waiver, waive
from ..._report import WRITERS, text
from ..._report.record import Report
from ..request import outputs
from ..supervise.process import Worker
from ..supervise.signals import Signals
from . import terminal
from .errors import COULD_NOT_RUN, print_internal_error


def version() -> str:
    try:
        return metadata.version("gradcheck-cli")
    except metadata.PackageNotFoundError:
        return "unknown"


def build_report(
    results: Sequence[Result], options: Options, workers: Iterable[Worker], waivers: Iterable[str], signals: Signals
) -> Report:
    environment: dict[str, object] = {"gradcheck-cli": version()}
    for worker in workers:
        environment |= worker.environment
    environment |= {"device": environment.get("device", options.device), "seed": options.seed}
    if options.dtype:
        environment["dtype"] = options.dtype
    if options.shard:
        environment["shard"] = "{}/{}".format(*options.shard)
    incomplete = signals.stop.is_set()
    findings = () if incomplete else _unused(waivers, results, options)
    return Report(tuple(results), environment, findings=findings, strict=options.strict, incomplete=incomplete)


def _unused(waivers: Iterable[str], results: Sequence[Result], options: Options) -> tuple[Finding, ...]:
    idle = [waiver for waiver in waivers if not any(is_used(waiver, result, result.name) for result in results)]
    return tuple(waive(unused_waiver(waiver), options.ignore, None) for waiver in idle if waiver != "unused-waiver")


def publish(
    report: Report, destinations: list[outputs.Destination], echo: bool, signals: Signals, bugs: list[str]
) -> int:
    """Write every report that can be written, and return the exit status. `echo` adds the text on the terminal."""
    lost = []
    if signals.number and sys.stderr.isatty():
        terminal.emit(sys.stderr, "\n")  # after the ^C that the terminal echoed
    streamed = [output.format for output in destinations if output.path is None]
    for output in sorted(destinations, key=lambda output: output.path is None):
        try:
            if output.path:
                outputs.write(output.path, WRITERS[output.format](report))
            elif output.format == "text":
                _print(report, stderr=False)
            else:
                terminal.emit(sys.stdout, WRITERS[output.format](report), "utf-8")
        except OSError as error:
            lost.append(f"the report could not be written to {shown(output.path or 'stdout')}: {error.strerror}")
    if echo and "text" not in streamed:
        _print(report, stderr=bool(streamed))
    for problem in (*report.errors, *lost):
        terminal.print_error(problem)
    if bugs:
        return print_internal_error(bugs[0])
    if signals.number:
        return 128 + signals.number
    return report.status or (COULD_NOT_RUN if lost else 0)


def _print(report: Report, *, stderr: bool) -> None:
    stream = sys.stderr if stderr else sys.stdout
    terminal.emit(stream, text.render(report, width=terminal.width(stream), colour=terminal.has_colour(stream)))
