"""The flags for pytest. Every run of every version imports this module, so it adds them and nothing else."""

from __future__ import annotations

from types import ModuleType

import pytest

OLDEST_PYTEST = 7


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("gradcheck").addoption
    add("--gradcheck", action="store_true", help="collect case_*.py and *_cases.py, and check each case's gradient")
    add(
        "--gradcheck-calls", action="store_true", help="check every autograd.Function and custom op that the tests call"
    )
    add(
        "--gradcheck-output",
        action="append",
        metavar="[FORMAT:]PATH",
        help="write the report of --gradcheck-calls there too; may be repeated",
    )
    add(
        "--gradcheck-seconds",
        type=float,
        metavar="SECONDS",
        help="the work that --gradcheck-calls may spend on each Function, counted in nominal seconds (default: 10)",
    )


def pytest_configure(config: pytest.Config) -> None:
    cases, calls = config.getoption("--gradcheck"), config.getoption("--gradcheck-calls")
    for flag in ("--gradcheck-output", "--gradcheck-seconds"):
        if not calls and config.getoption(flag) is not None:
            raise pytest.UsageError(f"{flag} needs --gradcheck-calls")
    if (cases or calls) and int(pytest.__version__.partition(".")[0]) < OLDEST_PYTEST:
        raise pytest.UsageError(
            f"gradcheck-cli needs pytest {OLDEST_PYTEST} or later, and this is {pytest.__version__}"
        )
    if cases:
        from ._front.commands import pytest_items

        config.pluginmanager.register(pytest_items.CasesPlugin(config), "gradcheck-cases")
    if calls:
        from ._front.commands import pytest_calls

        config.pluginmanager.register(pytest_calls.CallsPlugin(config, _load_engine), "gradcheck-calls")


def _load_engine() -> ModuleType:
    from . import _engine

    return _engine
