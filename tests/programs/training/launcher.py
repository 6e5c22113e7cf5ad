"""The script that `diagnose` watches when a test gives it a function."""

import sys

from tests.support.training_scripts import pending

frame = None


def keep_frame(entered, event, argument):
    """Keep the program's variables alive after it has ended, as a script's own are when the rules finish."""
    global frame
    frame = entered
    sys.setprofile(None)


program = pending.pop()
sys.setprofile(keep_frame)
program()
