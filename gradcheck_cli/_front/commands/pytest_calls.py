"""`pytest --gradcheck-calls`: a sampler runs beside the tests, and one report follows them."""

import contextlib
import json
import sys
import time
from collections.abc import Callable, Generator
from dataclasses import replace
from typing import Any, Protocol

import pytest

from ..._model.functions import FunctionRecord, merged
from ..._model.options import Options, parse_options
from ..._model.paths import shown
from ..._model.records import Result
from ..._model.settings import Settings, UsageError
from ..._model.verdicts import make_result
from ..._model.waivers import as_configured
from ..._report import WRITERS, text
from ..._report.record import Report
from ..._wire.messages import Message, encode, to_function_record
from ..request import config as configuration
from ..request import outputs
from . import terminal
from .reporting import version

KEYS = (
    "ignore",
    "assume",
    "strict",
    "seed",
    "order",
    "search",
    "search_budget",
)  # the rest of the configuration describes the cases
DEFAULT_SECONDS = 10.0  # of counted work, for the checks of one Function in one process
NOTHING_CHECKED = (
    "No gradient was checked. A test has to call a Function on a tensor with requires_grad=True. "
    "With strict = true under [tool.gradcheck-cli], this fails the run."
)
_FLAGS = {"output": "--gradcheck-output", "timeout": "--gradcheck-seconds"}
_SHARE = "gradcheck_calls"  # the key under which an xdist worker hands in what it found
_REFUSAL = "gradcheck_refusal"  # or why the engine cannot work with the installed torch


class SessionSampler(contextlib.AbstractContextManager[Any], Protocol):
    test: str
    device: str
    bug: str | None

    def records(self) -> list[FunctionRecord]: ...


class Engine(Protocol):
    @property
    def calls_in_tests(self) -> Callable[[Settings], SessionSampler]: ...

    def environment(self, device: str) -> dict[str, str]: ...


class CallsPlugin:
    def __init__(self, config: pytest.Config, load_engine: Callable[[], Engine]) -> None:
        """The engine is loaded only in a process that runs tests, and after its first conftest.py."""
        here = config.invocation_params.dir
        try:
            found = configuration.find(here).values
            given = parse_options({key: config.getoption(flag) for key, flag in _FLAGS.items()}, _FLAGS.__getitem__)
            self._options = Options(**{key: found[key] for key in KEYS if key in found}, **given)
            self._outputs = outputs.plan(self._options.output, None, here)
        except UsageError as error:
            raise pytest.UsageError(str(error).replace("--output", _FLAGS["output"], 1)) from None
        self._config, self._load_engine = config, load_engine
        self._sampler: SessionSampler | None = None
        self._shares: list[Message] = []  # one from each process that ran tests
        self._lost_a_worker = False
        self._report: Report | None = None
        self._problems: list[str] = []
        self._started = time.perf_counter()

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, Any, None]:
        if self._config.pluginmanager.has_plugin("dsession") or self._config.getoption("collectonly"):
            yield
            return
        try:
            engine = self._load_engine()
            settings = self._options.settings(self._options.timeout or DEFAULT_SECONDS)
            sampler = self._sampler = engine.calls_in_tests(settings)
        except UsageError as error:
            if not hasattr(self._config, "workeroutput"):
                raise pytest.UsageError(str(error)) from None
            self._config.workeroutput[_REFUSAL] = str(error)  # xdist takes a worker that leaves early for a crash
            yield
            return
        with sampler:
            yield
        environment = {"device": sampler.device} | engine.environment(sampler.device)
        share = {"records": sampler.records(), "bug": sampler.bug, "environment": environment}
        self._shares.append(json.loads(encode(share)))
        if hasattr(self._config, "workeroutput"):
            self._config.workeroutput[_SHARE] = json.dumps(self._shares.pop())

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        if self._sampler is not None:
            self._sampler.test = item.nodeid
        _lift_deadline(getattr(item, "obj", None))

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        if refusal := getattr(node, "workeroutput", {}).get(_REFUSAL):
            raise pytest.UsageError(refusal)
        if share := getattr(node, "workeroutput", {}).pop(_SHARE, None):
            self._shares.append(json.loads(share))
        elif not hasattr(node, "workeroutput"):
            self._lost_a_worker = True

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if not self._shares:
            return
        self._report = report = self._build_report(session)
        for output in self._outputs:
            try:
                if output.path:
                    outputs.write(output.path, WRITERS[output.format](report))
            except OSError as error:
                self._problems.append(f"the report could not be written to {shown(str(output.path))}: {error.strerror}")
        bug = next((share["bug"] for share in self._shares if share["bug"]), None)
        if bug:
            self._problems.append(f"{bug}this is a fault of gradcheck-cli, not of your code; please report it")
        if session.exitstatus != pytest.ExitCode.OK:
            return
        if _fails(report):
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
        elif self._problems:
            session.exitstatus = pytest.ExitCode.INTERNAL_ERROR if bug else pytest.ExitCode.USAGE_ERROR

    def _build_report(self, session: pytest.Session) -> Report:
        records = merged(to_function_record(fields) for share in self._shares for fields in share["records"])
        stopped = bool(session.shouldstop or session.shouldfail) or session.exitstatus == pytest.ExitCode.INTERRUPTED
        return Report(
            tuple(map(self._result, records)),
            {"gradcheck-cli": version(), **self._shares[0]["environment"], "seed": self._options.seed},
            time.perf_counter() - self._started,
            strict=self._options.strict,
            incomplete=stopped or self._lost_a_worker,
        )

    def _result(self, record: FunctionRecord) -> Result:
        id = f"{shown(record.file)}::{record.name}" if record.file else record.name
        result = make_result(
            record.outcome, self._options, id=id, file=record.file, name=record.name, seconds=record.seconds
        )
        return as_configured(result)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._report is None:
            return
        terminalreporter.section("gradcheck: Functions and custom ops")
        report = replace(self._report, verbose=self._config.getoption("verbose") > 1)
        terminalreporter.write(text.render(report, width=terminal.width(sys.stdout), colour=terminalreporter.hasmarkup))
        for output in self._outputs:
            if output.path is None and output.format != "text":
                terminalreporter.write(WRITERS[output.format](report))
        for problem in self._problems:
            terminalreporter.write_line(f"error: {problem}", red=True)
        if _is_empty(report):
            terminalreporter.write_line(NOTHING_CHECKED, yellow=True)
        if _fails(report):
            terminalreporter.write_sep("=", "gradcheck fails this run, whatever the tests say", red=True, bold=True)
            if blocking := [result for result in report.results if result.verdict not in ("pass", "skipped")]:
                terminalreporter.stats["not passed by gradcheck"] = blocking  # which pytest's last line counts


def _fails(report: Report) -> bool:
    return (
        report.status == 1
        or bool(report.counts["inconclusive"])
        or (report.strict and (report.status != 0 or _is_empty(report)))
    )


def _is_empty(report: Report) -> bool:
    return all(result.verdict == "skipped" for result in report.results)


def _lift_deadline(test: object) -> None:
    """Hypothesis fails a test if one example is slow, as the one that gets checked would be."""
    function: Any = getattr(test, "__func__", test)
    if settings := getattr(function, "_hypothesis_internal_use_settings", None):
        function._hypothesis_internal_use_settings = type(settings)(settings, deadline=None)
