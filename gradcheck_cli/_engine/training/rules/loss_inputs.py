"""A loss that is given probabilities where it takes logits, or logits where it takes log-probabilities."""

from collections.abc import Iterator

from torch import Tensor

from ...checks.protocol import CheckResult, Fault, Passed
from ...compat.torch_private import Node, node_kind
from ...messages.losses import loss_input
from ...trace.facts import Op
from ...trace.graph import node_of, op_of
from ...util.tensors import is_readable
from ..events import BeforeBackward, Event, OpRan
from .protocol import NO_BACKWARD, Rule

_KEY = "gradcheck_cli.loss_input"  # on the node of such a loss
# These move values about and keep them as they are, or nearly.
_MOVES = {
    *("View", "UnsafeView", "ReshapeAlias", "T", "Transpose", "Permute", "Squeeze", "Unsqueeze", "Alias", "Clone"),
    *("ToCopy", "Select", "Slice", "Index", "Stack", "Cat", "Split", "SplitWithSizes", "Unbind", "Expand", "Flip"),
    *("IndexSelect", "MaskedSelect", "Mean", "AvgPool2D", "AdaptiveAvgPool2D"),
    *("UpsampleNearest2D", "UpsampleNearest3D", "UpsampleLinear1D", "UpsampleBilinear2D", "UpsampleTrilinear3D"),
}
_MIXES = {"Add", "Mul", "Div", "Sum", "Clamp", "ClampMin"}  # as in the weighted mean of an ensemble
_LAYERS = {"Addmm", "Mm", "Bmm", "Convolution", "Embedding"}
_LOGARITHMS = {"LogSoftmax", "Log", "Log1P", "Logsumexp", "LogSigmoid", "Softplus", "Logaddexp", ""}  # or a Function
_SQUASHES = {
    "cross_entropy": ("Softmax", "Sigmoid"),
    "log_softmax": ("Softmax",),
    "binary_cross_entropy_with_logits": ("Sigmoid", "Softmax"),
    "nll_loss": ("Softmax", "Sigmoid"),
    "kl_div": ("Softmax", "Sigmoid"),
    "ctc_loss": ("Softmax", "Sigmoid"),
}
_TAKING_LOGS = ("nll_loss", "kl_div", "ctc_loss")
MAX_MOVES = 16
UNNORMALISED = 0.05  # in the log of the total probability, far above what 16 bits round it by


class LossInputs(Rule):
    name = "loss"
    needs_trace = True
    ops = frozenset({*_SQUASHES, "sub"})
    _looked = _any_marked = False

    def on(self, event: Event) -> Iterator[Fault]:
        if isinstance(event, OpRan) and event.op.is_recorded:
            (self._inspect_difference if event.op.name == "sub" else self._inspect)(event)
        elif isinstance(event, BeforeBackward):
            self._looked, nodes = True, event.call.graph.notes if self._any_marked else {}
            # With their logsumexp beside it, picking raw logits is a cross entropy written out.
            written_out = any(node_kind(node) == "Logsumexp" for node in nodes)
            for finding, is_raw in filter(None, (node.metadata.get(_KEY) for node in nodes)):
                if not (is_raw and written_out):
                    yield Fault(finding)

    def _inspect(self, event: OpRan) -> None:
        given, name = event.args[0] if event.args else event.kwargs.get("input"), event.op.name
        if not isinstance(given, Tensor) or not is_readable(given) or (node := node_of(event.result)) is None:
            return
        if name == "nll_loss" and event.result.dim():  # unreduced, it is also a way to pick one value from each row
            return
        maker = _maker(node_of(given))
        if maker is not None and node_kind(maker) in _MIXES and _is_distribution(given):
            maker = _mixed_softmax(maker) or maker
        if maker is None or (op := op_of(maker) or _named_above(node_of(given), maker)) is None:
            return
        kind = node_kind(maker)
        if kind in _SQUASHES[name]:
            what = "probabilities"
        elif name in _TAKING_LOGS and _is_score(maker) and bool((given > 0).any()):
            what = "raw scores"
        elif name == "nll_loss" and kind == "LogSoftmax" and maker is node_of(given) and _is_off_axis(given):
            what = "values that are normalised over another dimension than the classes"
        else:
            return
        node.metadata[_KEY], self._any_marked = (loss_input(event.op, op, what), what == "raw scores"), True

    def _inspect_difference(self, event: OpRan) -> None:
        """`x - x.logsumexp()` is a log_softmax written out, as in `Categorical(logits=x)`."""
        if (node := node_of(event.result)) is None or len(node.next_functions) != 2:
            return
        (given, _), (total, _) = node.next_functions
        if total is None or node_kind(total) != "Logsumexp" or total.next_functions[0][0] is not given:
            return
        maker = _maker(given)
        if maker is not None and node_kind(maker) == "Softmax" and (op := op_of(maker)) and (loss := op_of(total)):
            node.metadata[_KEY], self._any_marked = (loss_input(loss, op, "probabilities"), False), True

    def finish(self) -> CheckResult:
        return Passed() if self._looked else NO_BACKWARD


def _maker(node: Node) -> Node | None:
    """The node that computed the values, below any that only moved them."""
    for _ in range(MAX_MOVES):
        if node is None or not (node_kind(node) in _MOVES or ((op := op_of(node)) and op.name == "dropout")):
            return node
        node = node.next_functions[0][0]
    return None


def _is_distribution(given: Tensor) -> bool:
    values = given.detach().float()
    if values.dim() < 2 or values.shape[1] < 2:
        return False
    return bool((values >= 0).all() and (values.sum(1).log().abs() < UNNORMALISED).all())


def _mixed_softmax(mix: Node) -> Node | None:
    """The nearest softmax among the values that it combines."""
    level = [mix]
    for _ in range(MAX_MOVES):
        makers = (_maker(child) for one in level if node_kind(one) in _MIXES for child, _ in one.next_functions)
        level = list(dict.fromkeys(filter(None, makers)))
        if found := next((one for one in level if node_kind(one) == "Softmax" and op_of(one)), None):
            return found
    return None


def _is_score(node: Node) -> bool:
    """Whether every way down from here meets a layer, within a few ops and before any logarithm."""
    level = {node}
    for _ in range(MAX_MOVES):
        if any(node_kind(one) in _LOGARITHMS for one in level):
            return False
        level = {child for one in level if node_kind(one) not in _LAYERS for child, _ in one.next_functions if child}
    return not level


def _named_above(node: Node, maker: Node) -> Op | None:
    """The op of which `maker` is an inner node, as the product is of `linear` on a batch of sequences."""
    op = None
    while node is not maker:
        op, node = op_of(node) or op, node.next_functions[0][0]
    return op


def _is_off_axis(given: Tensor) -> bool:
    """A square of scores is normalised both ways in a contrastive loss."""
    if given.dim() < 2 or (given.dim() == 2 and given.shape[0] == given.shape[1]):
        return False
    return bool((given.detach().float().logsumexp(1).abs() > UNNORMALISED).any())
