"""A project's conftest.py, under a torch on which our hook on backward has no effect."""

import pytest
import upstream_changes

upstream_changes.backward_hook_bypassed(pytest.MonkeyPatch())
