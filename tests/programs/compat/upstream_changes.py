"""Changes that a later torch might make. Each takes a `pytest.MonkeyPatch`, and holds for Functions defined later."""

import types

import torch
from torch.autograd.function import BackwardCFunction, Function, FunctionMeta

TORCHS_APPLY = vars(Function)["apply"]
TORCHS_BACKWARD = BackwardCFunction.apply


def _for_each_new_function(monkeypatch, change):
    original = FunctionMeta.__init__

    def init(cls, *args):
        original(cls, *args)
        change(cls)

    monkeypatch.setattr(FunctionMeta, "__init__", init)


def storage_id_renamed(monkeypatch):
    monkeypatch.delattr(torch._C, "_storage_id")


def imported_name_renamed(monkeypatch):
    monkeypatch.delattr(torch.overrides, "_pop_mode_temporarily")


def forward_cls_renamed(monkeypatch):
    def rename(cls):
        cls._backward_cls._function_cls = cls
        del cls._backward_cls._forward_cls

    _for_each_new_function(monkeypatch, rename)


def forward_hook_bypassed(monkeypatch):
    """Each Function gets an `apply` of its own, so a patch on the base class has no effect."""
    _for_each_new_function(monkeypatch, lambda cls: setattr(cls, "apply", TORCHS_APPLY))


def backward_hook_bypassed(monkeypatch):
    _for_each_new_function(monkeypatch, lambda cls: setattr(cls._backward_cls, "apply", TORCHS_BACKWARD))


def _rename_nodes(monkeypatch, rename):
    nodes = types.ModuleType("nodes")
    for name, cls in vars(torch._C._functions).items():
        if isinstance(cls, type):
            setattr(nodes, rename(name), cls if rename(name) == name else type(rename(name), (), dict(vars(cls))))
    monkeypatch.setattr(torch._C, "_functions", nodes)


def all_nodes_renamed(monkeypatch):
    _rename_nodes(monkeypatch, lambda name: name.replace("Backward", "Grad"))


def softmax_node_renamed(monkeypatch):
    _rename_nodes(monkeypatch, lambda name: "SoftMaxBackward0" if name == "SoftmaxBackward0" else name)
