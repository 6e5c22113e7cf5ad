"""The table holds for the installed versions, and covers every private name that the source uses."""

import ast
import re

import pytest
import torch

from gradcheck_cli._engine.compat import capabilities
from gradcheck_cli._engine.compat.capabilities import TABLE, Feature
from tests.support.devices import needs_triton
from tests.support.paths import ROOT

PACKAGE = ROOT / "gradcheck_cli"
SOURCES = sorted([*(PACKAGE / "_engine").rglob("*.py"), *(PACKAGE / "_worker").rglob("*.py")])
COVERED = {name for entries in TABLE.values() for entry in entries for name in entry.names}
PYTHONS = {
    *("_asdict", "_fields", "_make", "_replace", "_getframe", "_exit", "_run_exitfuncs", "_target", "_DummyThread"),
    *("_execute_mock_call", "_increment_mock_call", "_thread", "_registry"),
}
# These are only compared with names that turn up. Nothing is looked up by them.
RECOGNISED = {
    *("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"),
    "_torchdynamo_orig_callable",
    *("_Dirichlet", "_sample_dirichlet", "_standard_gamma", "_values", "_is_zerotensor", "_is_param"),
    *("_c10d_functional", "_c10d_functional_autograd", "_dtensor", "_assert", "_check"),
    *("_backend", "_six", "_thnn"),  # removed long ago, and still found in users' code
}
FRAGMENTS = {"_raw", "_raw_saved_", "_saved_", "_global_", "_val", "_ty", "_rn", "__nv_", "_variant"}  # of longer names


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name != "_"


def own_names(tree):
    """The methods, attributes and variables that a file of ours defines."""
    for node in ast.walk(tree):
        if isinstance(node, ast.ClassDef):
            yield from (member.name for member in node.body if isinstance(member, ast.FunctionDef))
        elif isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self":
            yield node.attr
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id


def private_names(node):
    """The private names in one node. Whatever lies in `_C`, or is imported from a private module, is one."""
    if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "cls", "super()"):
        is_in_extension = re.fullmatch(r"(torch\.)?_C(\._\w+)*", ast.unparse(node.value))
        return [node.attr] if is_in_extension or is_private(node.attr) else []
    if isinstance(node, ast.Import):
        return [part for alias in node.names for part in alias.name.split(".") if is_private(part)]
    if isinstance(node, ast.ImportFrom) and not node.level and node.module != "__future__":
        modules = [part for part in node.module.split(".") if is_private(part)]
        return modules + [alias.name for alias in node.names if modules or is_private(alias.name)]
    if isinstance(node, ast.keyword) and is_private(node.arg or ""):
        return [node.arg]
    if isinstance(node, ast.Constant) and isinstance(node.value, str) and node.value.isidentifier():
        return [node.value] if is_private(node.value) else []
    return []


def uncovered(text):
    tree = ast.parse(text)
    used = {name for node in ast.walk(tree) for name in private_names(node)}
    return used - COVERED - PYTHONS - RECOGNISED - FRAGMENTS - set(own_names(tree))


def test_the_table_covers_every_private_name_in_the_source():
    """Add a name that this finds to `capabilities.TABLE`, under the feature that needs it."""
    found = {str(path.relative_to(PACKAGE)): uncovered(path.read_text()) for path in SOURCES}
    assert {path: names for path, names in found.items() if names} == {}


@pytest.mark.parametrize(
    "text", ["torch._new", "_C.new", "node._new()", "getattr(node, '_new')", "from torch._ops import new", "f(_new=1)"]
)
def test_a_new_private_name_would_be_found(text):
    assert uncovered(text) in ({"new"}, {"_new"})


MARKS = {
    Feature.TRITON: needs_triton,
    Feature.DTENSORS: pytest.mark.thorough,  # these three take seconds to import
    Feature.DYNAMO: pytest.mark.thorough,
    Feature.COMPILE: pytest.mark.thorough,
}


@pytest.mark.parametrize("feature", [pytest.param(feature, marks=MARKS.get(feature, ())) for feature in Feature])
def test_every_capability_holds(feature):
    assert TABLE[feature] and [entry.change for entry in TABLE[feature] if not capabilities.holds(entry)] == []


@pytest.mark.parametrize(
    "entries",
    [
        capabilities.attributes("torch:_C", "_gone"),
        capabilities.attributes("torch._gone", "name"),
        capabilities.variables("torch._library.custom_ops:CustomOpDef", "_gone"),
        capabilities.instance_attributes("torch.nn:Module", "_gone"),
        capabilities.nodes({"Gone"}),
        capabilities.node_attributes("Mul", "_saved_gone"),
        [capabilities.error_text("shapes", "gone", lambda: torch.ones(2) + torch.ones(3))],
    ],
    ids=lambda entries: entries[0].change,
)
def test_each_sort_of_probe_can_fail(entries):
    assert [capabilities.holds(entry) for entry in entries] == [False]
