import os
import shutil

import pytest
import torch

from gradcheck_cli.ops import kernel_path
from gradcheck_cli.ops._backends import build, cpu
from tests.support.ops_strategies import PATIENCE_SECONDS


@pytest.fixture(scope="session")
def compiler():
    command = (os.environ.get("CXX") or "c++").split()[0]
    if os.name != "posix" or shutil.which(command) is None:
        pytest.skip("no C++ compiler")
    return command


@pytest.fixture(scope="session")
def loader(compiler):
    patient = build.Loader(PATIENCE_SECONDS)
    assert patient.library() is not None
    return patient


@pytest.fixture
def native(loader, monkeypatch):
    monkeypatch.delenv("GRADCHECK_CLI_NATIVE", raising=False)
    monkeypatch.setattr(cpu, "_loader", loader)
    assert kernel_path("cpu", torch.float32) == "native"


@pytest.fixture(params=["native", "portable"])
def path(request, monkeypatch):
    if request.param == "native":
        request.getfixturevalue("native")
    else:
        monkeypatch.setenv("GRADCHECK_CLI_NATIVE", "0")
    return request.param
