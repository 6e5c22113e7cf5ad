"""Case files as pytest collectors. The cases run in a worker here too, so a crash fails one test."""

import fnmatch
import os
import re
import threading
import warnings
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

import pytest

from ..._model.options import Options
from ..._model.paths import shown
from ..._model.records import Result
from ..._model.settings import UsageError
from ..._model.waivers import as_configured
from ..._report import escaping, text
from ..._wire.messages import Source
from ..request import config as configuration
from ..request.targets import is_case_file
from ..supervise.case_worker import CaseWorker, Listing

CASE_NAME = re.compile(rb"""\bdef case_|\bf["']case_""")  # defined, or generated under a formatted name


class GradcheckWarning(UserWarning):
    """A finding that does not fail its case."""


class CasesPlugin:
    def __init__(self, config: pytest.Config) -> None:
        try:
            options = Options(**configuration.find(config.invocation_params.dir).values)
        except UsageError as error:
            raise pytest.UsageError(str(error)) from None
        self.case_worker = CaseWorker(options, threading.Event(), parallel=hasattr(config, "workerinput"))
        self.busy = False
        config.addinivalue_line("markers", "gradcheck: a case that gradcheck-cli checks")

    @pytest.hookimpl(hookwrapper=True)
    def pytest_collect_file(self, file_path: Path, parent: pytest.Collector) -> Generator[None, Any, None]:
        collected = yield
        if file_path.suffix != ".py":
            return
        patterns = parent.config.getini("python_files")
        holds_tests = any(fnmatch.fnmatch(file_path.name, os.path.basename(pattern)) for pattern in patterns)
        named = parent.session.isinitpath(file_path) and CASE_NAME.search(file_path.read_bytes())
        if named or is_case_file(file_path.name):
            # Left to itself, pytest imports any file that is named on its command line into its own process.
            others = [node for node in collected.get_result() if holds_tests or not isinstance(node, pytest.Module)]
            collected.force_result([*others, CaseFile.from_parent(parent, path=file_path, plugin=self)])

    def pytest_unconfigure(self) -> None:
        if not self.busy:
            self.case_worker.worker.retire()
        self.case_worker.worker.close()

    def list(self, source: Source) -> Listing:
        self.busy = True
        self.case_worker.start()
        listing = self.case_worker.load(source)
        self.busy = False
        return listing

    def run(self, listing: Listing, name: str) -> Result:
        if self.busy:  # an exception, such as pytest-timeout's, cut the last command short
            self.case_worker.worker.abandon()
        self.busy = True
        result = self.case_worker.run(listing, name)
        self.busy = False
        return result


class CaseFile(pytest.File):
    def __init__(self, *, plugin: CasesPlugin, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._plugin = plugin

    def collect(self) -> Iterator["CaseItem"]:
        try:
            listing = self._plugin.list(Source(shown(str(self.path)), str(self.path)))
        except UsageError as error:
            raise self.CollectError(str(error)) from None
        # A file that cannot be imported is one failing test, since a collection error would stop all the others.
        names = ["import"] if listing.failure else list(listing.cases)
        for name in names:
            yield CaseItem.from_parent(self, name=name, plugin=self._plugin, listing=listing)


class CaseItem(pytest.Item):
    def __init__(self, *, plugin: CasesPlugin, listing: Listing, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._plugin, self._listing = plugin, listing
        self.add_marker("gradcheck")

    def runtest(self) -> None:
        result = self._listing.failure or self._plugin.run(self._listing, self.name)
        if result.verdict == "skipped":
            raise pytest.skip.Exception(escaping.one_line(result.reason or ""), _use_item_location=True)
        if result.verdict != "pass":
            bugs, self._plugin.case_worker.bugs = self._plugin.case_worker.bugs, []
            pytest.fail("\n".join([text.render_result(as_configured(result)), *bugs]), pytrace=False)
        for finding in result.findings:
            message = escaping.one_line(f"{finding.severity}[{finding.code}]: {finding.message}")
            file, line = next(((place.file, place.line) for place in finding.locations), (str(self.path), 1))
            if finding.severity == "waived":  # visible, yet no failure under `-W error`
                self.add_report_section("call", "gradcheck", message + "\n")
            else:
                warnings.warn_explicit(message, GradcheckWarning, file, line)

    def reportinfo(self) -> tuple[Path, int, str]:
        place = self._listing.cases.get(self.name)
        return self.path, place[1] - 1 if place and place[0] == str(self.path) else 0, self.name
