"""The runner: every independent fault is reported, a waiver covers only its own, and each check says how it ended."""

import pytest
import torch

from gradcheck_cli import Case, check
from gradcheck_cli._engine.call import edits, hold
from gradcheck_cli._engine.trace.graph import BackwardPass
from gradcheck_cli._engine.trace.ledger import Ledger
from gradcheck_cli._engine.trace.recorder import Recorder
from gradcheck_cli._engine.trace.tracer import Tracer
from tests.support.gallery import assert_clean, examine, leaf, op, statuses, summary


def found(result):
    return sorted((f.code, f.names[0] if f.names else None, f.severity) for f in result.findings)


def scaling(name, factor=1):
    """It overwrites its upstream gradient, and is off by `factor`."""
    return op(lambda x: 2 * x, lambda g, x: g.contiguous().mul_(2 * factor), name)


def test_each_function_answers_for_itself():
    first, second = op(torch.sin, lambda g, x: g, "First"), op(torch.exp, lambda g, x: -g, "Second")
    result = examine(lambda: (lambda x: second(first(x)) + x * x.detach(), (leaf(4),)))
    expected = [
        ("graph-cut", "x", "error"),
        ("wrong-gradient", "First", "error"),
        ("wrong-gradient", "Second", "error"),
    ]
    assert found(result) == expected


def test_a_waiver_for_one_function_leaves_another_with_the_same_code():
    a, b = scaling("A"), scaling("B")
    result = examine(lambda: Case(lambda x: a(b(x).sin()), (leaf(4),), ignore=("mutates-upstream:A",)))
    assert found(result) == [("mutates-upstream", "A", "waived"), ("mutates-upstream", "B", "error")]


def test_a_waiver_for_one_input_leaves_the_other():
    def case(factor):
        product = op(torch.mul, lambda g, a, b: (-g * b, factor * g * a))
        return Case(lambda a, b: product(a, b), (leaf(4), leaf(4)), ignore=("wrong-gradient:a",))

    assert examine(lambda: case(1)).verdict == "pass"
    assert [(f.severity, f.evidence["input"]) for f in examine(lambda: case(2)).findings] == [
        ("error", "b"),
        ("waived", "a"),
    ]


@pytest.mark.parametrize("factor", [1, 2])
@pytest.mark.parametrize("waivers", [(), ("mutates-input",)])
def test_a_kernel_that_overwrites_its_input_still_has_its_gradient_checked(factor, waivers):
    square = op(torch.square, lambda g, x: x.data.mul_(2 * factor * g).clone(), "Square")
    result = examine(lambda: Case(square, (leaf(4),), ignore=waivers))
    overwrite = ("mutates-input", "Square", "waived" if waivers else "error")
    assert found(result) == [overwrite] + [("wrong-gradient", "Square", "error")] * (factor == 2)
    assert statuses(result)["gradient"] == ("pass" if factor == 1 else "fail")


def test_a_waiver_for_a_function_does_not_cover_a_difference_outside_it():
    rounded = op(torch.round, lambda g, x: g, "Round")

    def reference(x):
        return (x + (x.round() - x).detach()) * 2

    def case(fn):
        return Case(fn, (leaf(6),), reference=reference, ignore=("wrong-gradient:Round",))

    assert examine(lambda: case(lambda x: rounded(x) * 2)).verdict == "pass"
    assert examine(lambda: case(lambda x: rounded(x) + rounded(x.detach()))).verdict == "fail"


def test_a_check_that_did_not_look_has_not_passed():
    def cast(x):
        with torch.autocast("cpu", torch.bfloat16):
            return x @ x.T

    assert statuses(examine(lambda: (cast, (leaf(4, 4),))))["precision"] == "skipped"
    waived = examine(lambda: Case(torch.sin, (leaf(4),), reference=torch.cos, ignore=("wrong-output",)))
    assert (waived.verdict, statuses(waived)["reference"], statuses(waived)["gradient"]) == ("pass", "skipped", "pass")


def test_a_waived_nan_leaves_nothing_to_pass():
    assert examine(lambda: Case(torch.log, (-leaf(4).abs(),), ignore=("non-finite",))).verdict == "inconclusive"


def test_a_waived_fault_is_not_explained():
    def case(*waivers):
        return Case(op(torch.sin, lambda g, x: g * x), (leaf(16, 16),), ignore=waivers)

    reported, waived = examine(case), examine(lambda: case("wrong-gradient"))
    assert waived.calls < reported.calls <= 150
    assert (waived.findings[0].picture, statuses(waived)["gradient"]) == (None, "skipped")


class Faint(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x, factor: setattr(ctx, "factor", factor) or 2 * x)
    backward = staticmethod(lambda ctx, g: (ctx.factor * g, None))


faint = Faint.apply


@pytest.mark.parametrize("holder", ["global", "closure", "attribute", "default"])
def test_check_sees_an_alias_of_apply_that_was_bound_before_it(holder):
    local, module = Faint.apply, torch.nn.Module()
    module.step = Faint.apply
    fn = {
        "global": lambda x, k: x + 1e-7 * faint(x, k),
        "closure": lambda x, k: x + 1e-7 * local(x, k),
        "attribute": lambda x, k: x + 1e-7 * module.step(x, k),
        "default": lambda x, k, apply=Faint.apply: x + 1e-7 * apply(x, k),
    }[holder]
    assert found(check(fn, (leaf(4), 3))) == [("wrong-gradient", "Faint", "error")]
    assert_clean(check(fn, (leaf(4), 2)))
    assert faint == local == module.step == Faint.apply


class Planted(RuntimeError):
    pass


def plant(*args, **kwargs):
    raise Planted("sizes do not match")


HOOKS = [
    (Recorder, "before_op"),
    (Recorder, "after_op"),
    (Recorder, "sample"),
    (Tracer, "new_op"),
    (Ledger, "enter"),
    (BackwardPass, "before_node"),
    (BackwardPass, "after_node"),
    (hold, "duplicate"),
    (edits, "callee_of"),
]


@pytest.mark.parametrize(("owner", "name"), HOOKS, ids=[name for _, name in HOOKS])
@pytest.mark.parametrize("swallows", [False, True], ids=["raises", "swallows"])
def test_an_error_in_our_hooks_is_ours(monkeypatch, owner, name, swallows):
    wrong, x = op(torch.sin, lambda g, x: g), leaf(3)

    def fn(x):
        try:
            return wrong(x.exp()) * x.detach()
        except Exception:
            if swallows:
                return x * 1
            raise

    monkeypatch.setattr(owner, name, plant)
    with pytest.raises(Planted):
        print(summary(examine(lambda: (fn, (x,)))))


def test_the_command_ends_with_4_for_such_an_error(project):
    project.write(
        "planted_cases.py",
        """
        import torch
        from gradcheck_cli._engine.trace.recorder import Recorder

        def case_sine():
            x = torch.randn(3, requires_grad=True)
            Recorder.before_op = lambda *args: 1 / 0
            return torch.sin, (x,)
        """,
    )
    finished = project.run("run", "planted_cases.py")
    assert finished.status == 4 and "forward-error" not in finished.stdout
