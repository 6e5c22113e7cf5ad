"""Wording a loss that runs, but does not measure what it seems to."""

from ..._model.records import Finding
from ..trace.facts import Op
from ..util import source
from ..util.source import Label, Site

# The hint for each loss, by what it takes.
_TAKES_LOGITS = {
    "cross_entropy": "Remove the {maker}: cross_entropy applies log_softmax itself.",
    "binary_cross_entropy_with_logits": "Remove the {maker}: this loss applies the sigmoid itself.",
    "log_softmax": "Remove the {maker}, or take the log of its result.",
    "logsumexp": "Remove the {maker}, or give a distribution these as probs= and not as logits=.",
}
_TAKES_LOG_PROBABILITIES = {
    "ctc_loss": "Give it log_softmax of the logits over the classes.",
    "nll_loss": "Give it log_softmax of the logits over the classes, or use cross_entropy.",
    "kl_div": "Give it log_softmax of the logits as its first argument.",
}


def _warning(code: str, message: str, hint: str, labels: list[Label], evidence: dict[str, object]) -> Finding:
    hint = f"{hint} If this is meant, waive it with --ignore {code}."
    return Finding(code, message, hint, source.locations(labels), evidence, severity="warning")


def broadcast_loss(op: Op, spread: tuple[int, ...], averaged: Site | None) -> Finding:
    first, second = op.operands[:2]
    message = (
        f"{op.label} broadcasts {first.shape} against {second.shape} to {spread}, "
        "so the loss pairs every prediction with every target"
    )
    hint = "Give both the same shape, as with squeeze(-1). To compare all pairs, index with [:, None] on this line."
    column = max(first, second, key=lambda info: len(info.shape))
    labels = [
        (op.site, "they are broadcast here"),
        (column.provenance.site, f"the {column.shape} operand is made here"),
        (averaged, "the pairs are averaged here"),
    ]
    return _warning("broadcast-loss", message, hint, labels, {"shapes": [str(first.shape), str(second.shape)]})


def loss_input(loss: Op, maker: Op, given: str) -> Finding:
    made, used = (maker.site, f"{maker.label} is called here"), (loss.site, f"{loss.label} is called here")
    if loss.name in _TAKES_LOGITS:
        takes, hint, labels = "raw logits", _TAKES_LOGITS[loss.name], [made, used]
    else:
        takes, hint, labels = "log-probabilities", _TAKES_LOG_PROBABILITIES[loss.name], [used, made]
    message = f"{loss.label} takes {takes}, and is given {given} from {maker.label}"
    return _warning("loss-input", message, hint.format(maker=maker.label), labels, {"op": maker.label})
