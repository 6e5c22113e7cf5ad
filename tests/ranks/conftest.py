import os
from pathlib import Path

import pytest
import torch

collect_ignore_glob = [] if torch.distributed.is_available() else ["*"]


@pytest.fixture(scope="module")
def ranked(shared_project):
    """A project that can import the programs of this folder."""
    folders = [str(Path(__file__).parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    shared_project.variables["PYTHONPATH"] = os.pathsep.join(folders)
    return shared_project
