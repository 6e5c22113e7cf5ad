"""Applies the change that UPSTREAM_CHANGE names as a worker's host starts, before it imports the engine."""

import os
import sys

if "gradcheck_cli._worker" in " ".join(sys.orig_argv):
    import pytest
    import upstream_changes

    getattr(upstream_changes, os.environ["UPSTREAM_CHANGE"])(pytest.MonkeyPatch())
