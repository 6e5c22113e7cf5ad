import os
import shutil

import pytest
import torch
from ops_strategies import PATIENCE_SECONDS

from gradcheck_cli.ops import _build, _native, kernel_path


@pytest.fixture(scope="session")
def compiler():
    command = (os.environ.get("CXX") or "c++").split()[0]
    if os.name != "posix" or shutil.which(command) is None:
        pytest.skip("no C++ compiler")
    return command


@pytest.fixture(scope="session")
def library(compiler):
    built = _build.load_library(PATIENCE_SECONDS)
    assert built is not None
    return built


@pytest.fixture
def native(library, monkeypatch):
    monkeypatch.delenv("GRADCHECK_CLI_NATIVE", raising=False)
    monkeypatch.setattr(_native, "_library", lambda: library)
    assert kernel_path("cpu", torch.float32) == "native"


@pytest.fixture(params=["native", "portable"])
def path(request, monkeypatch):
    if request.param == "native":
        request.getfixturevalue("native")
    else:
        monkeypatch.setenv("GRADCHECK_CLI_NATIVE", "0")
    return request.param
