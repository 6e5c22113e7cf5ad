"""`diagnose` under Hugging Face's Trainer, accelerate and Lightning. Every model is built from a config."""

import os
from unittest import mock

import pytest

from tests.programs.training import frameworks
from tests.support.gallery import assert_clean, summary
from tests.support.training_scripts import is_marked, marks_in, programs_in

pytestmark = pytest.mark.filterwarnings("ignore")

PROGRAMS = programs_in(frameworks)


@pytest.fixture(autouse=True)
def fresh_accelerate(monkeypatch, tmp_path):
    """Undo the settings that accelerate keeps on its classes and in the environment."""
    monkeypatch.chdir(tmp_path)
    state = pytest.importorskip("accelerate.state")
    for name in ("lightning", "peft", "transformers"):
        pytest.importorskip(name)
    with mock.patch.dict(os.environ):
        yield
    state.AcceleratorState._reset_state(reset_partial_state=True)
    state.GradientState._reset_state()


@pytest.mark.parametrize("name", PROGRAMS)
def test_fault_and_mended_twin(diagnose, name):
    program = PROGRAMS[name]
    result = diagnose.faulty(program)
    assert [finding.code for finding in result.findings] == [program.code], summary(result)
    if marks_in(program):
        assert is_marked(result.findings[0].locations[0]), result.findings[0].locations
    assert_clean(sound := diagnose.mended(program))
    assert len(sound.notes) == 1, sound.notes
