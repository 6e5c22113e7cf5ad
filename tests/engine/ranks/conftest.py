import os

import psutil
import pytest
import torch

from tests.support.paths import PROGRAMS

collect_ignore_glob = [] if torch.distributed.is_available() else ["*"]


@pytest.fixture
def ranked(project):
    """A project that can import the programs for ranks. No process may be left in it afterwards."""
    folders = [str(PROGRAMS / "ranks"), *filter(None, [os.environ.get("PYTHONPATH")])]
    project.variables["PYTHONPATH"] = os.pathsep.join(folders)
    yield project
    left = [process for process in psutil.process_iter(["cwd"]) if process.info["cwd"] == str(project.folder)]
    assert psutil.wait_procs(left, timeout=10)[1] == []
