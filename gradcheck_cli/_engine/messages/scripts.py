"""Wording a script that has to be started another way, and an error of our own while one runs."""

import os
import traceback
from dataclasses import replace

from ..._model.paths import shown
from ..._model.records import Finding
from .errors import summary

MAX_FRAMES_SHOWN = 3


def run_as_module(finding: Finding, module: str, folder: str) -> Finding:
    where = "" if os.path.samefile(folder, os.curdir) else f", in the folder {shown(folder)}"
    return replace(finding, hint=f"The script is part of a package. Run `gradcheck-cli diagnose -m {module}`{where}.")


def own_error(error: BaseException, step: int, check: str | None) -> str:
    """Word an error of ours in a rule of that check, or with None in a hook that all rules depend on."""
    lost = f"one rule of the {check} check was" if check else "the rules for the training loop were"
    frames = traceback.extract_tb(error.__traceback__)[::-1][:MAX_FRAMES_SHOWN]
    places = ", from ".join(f"{os.path.basename(frame.filename)}:{frame.lineno}" for frame in frames)
    return (
        f"at step {step}, {lost} switched off by {summary(error)} (in {places}); "
        "this is a fault of gradcheck-cli, not of your code; please report it"
    )
