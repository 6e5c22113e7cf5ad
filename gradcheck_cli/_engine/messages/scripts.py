"""Wording a script that has to be started another way."""

import os
from dataclasses import replace

from ..._model.paths import shown
from ..._model.records import Finding


def run_as_module(finding: Finding, module: str, folder: str) -> Finding:
    where = "" if os.path.samefile(folder, os.curdir) else f", in the folder {shown(folder)}"
    return replace(finding, hint=f"The script is part of a package. Run `gradcheck-cli diagnose -m {module}`{where}.")
