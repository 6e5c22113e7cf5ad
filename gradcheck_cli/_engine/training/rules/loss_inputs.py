"""A loss that is given probabilities where it takes logits, or logits where it takes log-probabilities."""

from collections.abc import Collection, Iterator

from torch import Tensor

from ...._model.records import Finding
from ...checks.protocol import CheckResult, Fault, Passed
from ...compat.node_names import LAYERS, LOG_SOFTMAX, LOGARITHMS, LOGSUMEXP, MIXES, MOVES, SIGMOID, SOFTMAX
from ...compat.torch_nodes import Node, function_of, node_kind
from ...messages.losses import loss_input
from ...trace.facts import Op
from ...trace.graph import node_of, op_of
from ...util.tensors import is_readable
from ..events import BeforeBackward, Event, OpRan
from .protocol import NO_BACKWARD, Rule

_KEY = "gradcheck_cli.loss_input"  # on the node of such a loss
# For each loss, the kinds of node whose results it must not be given.
_SQUASHES = {
    "cross_entropy": (SOFTMAX, SIGMOID),
    "log_softmax": (SOFTMAX,),
    "binary_cross_entropy_with_logits": (SIGMOID, SOFTMAX),
    "nll_loss": (SOFTMAX, SIGMOID),
    "kl_div": (SOFTMAX, SIGMOID),
    "ctc_loss": (SOFTMAX, SIGMOID),
}
_TAKING_LOGS = ("nll_loss", "kl_div", "ctc_loss")
MAX_MOVES = 16  # nodes between a loss and the one that computed its input
UNNORMALISED = 0.05  # in the log of the total probability, far above what 16 bits round it by


class LossInputs(Rule):
    name = "loss"
    ops = frozenset({*_SQUASHES, "sub"})
    _looked = _any_marked = False

    def on(self, event: Event) -> Iterator[Fault]:
        if isinstance(event, OpRan) and event.op.is_recorded:
            if event.op.name == "sub":
                self._inspect_difference(event)
            else:
                self._inspect(event)
        elif isinstance(event, BeforeBackward):
            self._looked = True
            if self._any_marked:
                yield from _marked_faults(event.call.graph.notes)

    def _mark(self, node: Node, finding: Finding, *, is_raw: bool = False) -> None:
        """Keep the finding on the loss's node, to be reported if a backward pass reaches that."""
        node.metadata[_KEY] = finding, is_raw
        self._any_marked = True

    def _inspect(self, event: OpRan) -> None:
        """Mark a loss whose input was computed by an op that gives the wrong kind of values."""
        given, name = event.args[0] if event.args else event.kwargs.get("input"), event.op.name
        if not isinstance(given, Tensor) or not is_readable(given) or (node := node_of(event.result)) is None:
            return
        if name == "nll_loss" and event.result.dim():  # unreduced, it is also a way to pick one value from each row
            return
        maker = _maker_of_input(given)
        if maker is None or (op := op_of(maker) or _named_above(node_of(given), maker)) is None:
            return
        if node_kind(maker) in _SQUASHES[name]:
            self._mark(node, loss_input(event.op, op, "probabilities"))
        elif name in _TAKING_LOGS and _is_score(maker) and bool((given > 0).any()):
            self._mark(node, loss_input(event.op, op, "raw scores"), is_raw=True)
        elif name == "nll_loss" and _is_normalised_off_axis(given):
            what = "values that are normalised over another dimension than the classes"
            self._mark(node, loss_input(event.op, op, what))

    def _inspect_difference(self, event: OpRan) -> None:
        """Mark an `x - x.logsumexp()` whose x holds probabilities.

        That is a log_softmax written out, as in `Categorical(logits=x)`.
        """
        if (node := node_of(event.result)) is None or len(node.next_functions) != 2:
            return
        (given, _), (total, _) = node.next_functions
        if total is None or node_kind(total) != LOGSUMEXP or total.next_functions[0][0] is not given:
            return
        maker = _maker(given)
        if maker is not None and node_kind(maker) == SOFTMAX and (op := op_of(maker)) and (loss := op_of(total)):
            self._mark(node, loss_input(loss, op, "probabilities"))

    def finish(self) -> CheckResult:
        return Passed() if self._looked else NO_BACKWARD


def _marked_faults(nodes: Collection[Node]) -> Iterator[Fault]:
    """Yield the findings that were left on the nodes of a backward pass."""
    # With their logsumexp beside it, picking raw logits is a cross entropy written out.
    written_out = any(node_kind(node) == LOGSUMEXP for node in nodes)
    for finding, is_raw in filter(None, (node.metadata.get(_KEY) for node in nodes)):
        if not (is_raw and written_out):
            yield Fault(finding)


def _maker_of_input(given: Tensor) -> Node | None:
    """Return the node that computed a loss's input, or the softmax behind it if it is a mixture of probabilities."""
    maker = _maker(node_of(given))
    if maker is not None and node_kind(maker) in MIXES and _is_distribution(given):
        return _mixed_softmax(maker) or maker
    return maker


def _maker(node: Node) -> Node | None:
    """The node that computed the values, below any that only moved them."""
    for _ in range(MAX_MOVES):
        if node is None or not (node_kind(node) in MOVES or ((op := op_of(node)) and op.name == "dropout")):
            return node
        node = node.next_functions[0][0]
    return None


def _is_distribution(given: Tensor) -> bool:
    values = given.detach().float()
    if values.dim() < 2 or values.shape[1] < 2:
        return False
    return bool((values >= 0).all() and (values.sum(1).log().abs() < UNNORMALISED).all())


def _mixed_softmax(mix: Node) -> Node | None:
    """Return the nearest softmax among the values that a node combines."""
    level = [mix]
    for _ in range(MAX_MOVES):
        makers = (_maker(child) for one in level if node_kind(one) in MIXES for child, _ in one.next_functions)
        level = list(dict.fromkeys(filter(None, makers)))
        if found := next((one for one in level if node_kind(one) == SOFTMAX and op_of(one)), None):
            return found
    return None


def _is_score(node: Node) -> bool:
    """Whether a node's result is a layer's raw output.

    Every way down from it must meet a layer within a few ops, and before any logarithm.
    """
    level = {node}
    for _ in range(MAX_MOVES):
        if any(node_kind(one) in LOGARITHMS or function_of(one) for one in level):  # a Function may take one too
            return False
        level = {child for one in level if node_kind(one) not in LAYERS for child, _ in one.next_functions if child}
    return not level


def _named_above(node: Node, maker: Node) -> Op | None:
    """Return the op of which `maker` is an inner node, as the product is of `linear` on a batch of sequences."""
    op = None
    while node is not maker:
        op, node = op_of(node) or op, node.next_functions[0][0]
    return op


def _is_normalised_off_axis(given: Tensor) -> bool:
    """Whether it comes straight from a log_softmax over another dimension than the classes.

    A square matrix is let off, since a contrastive loss normalises it both ways.
    """
    if node_kind(node_of(given)) != LOG_SOFTMAX:
        return False
    if given.dim() < 2 or (given.dim() == 2 and given.shape[0] == given.shape[1]):
        return False
    return bool((given.detach().float().logsumexp(1).abs() > UNNORMALISED).any())
