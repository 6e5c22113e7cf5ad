"""case_wrong_for_more_rows, where axis 0 of x is 9."""

import runpy
import sys
from pathlib import Path

import torch

from gradcheck_cli import Case

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str((HERE / '..').resolve()))
original = runpy.run_path(str((HERE / '../stored_cases.py').resolve()))


def case_wrong_for_more_rows_variant():
    tensors = torch.load(Path(__file__).with_suffix(".pt"), weights_only=True)
    case = original['case_wrong_for_more_rows']()
    case = case if isinstance(case, Case) else Case(*case)
    fn, kwargs = case.fn, case.kwargs
    args = case.args if type(case.args) in (tuple, list) else (case.args,)
    args = (tensors['x'], tensors['gain'])
    kwargs = {}
    return Case(fn, args, kwargs=kwargs, reference=None, order=case.order, ignore=case.ignore)
