"""Loops in which torch raises an error."""

import torch
import torch.nn.functional as F

from tests.programs.training.common import batches, classifier, faulty, network, update


@faulty("graph-reused")
def loss_accumulated_over_steps(bug):
    model, opt = classifier()
    total = 0
    for x, y in batches():
        total = (total if bug else 0) + F.cross_entropy(model(x), y)  # <-
        update(opt, total)


@faulty("graph-reused")
def two_backwards_through_one_trunk(bug):
    model, opt = classifier()
    for x, y in batches():
        logits = model(x)
        logits.square().mean().backward(retain_graph=not bug)  # <-
        F.cross_entropy(logits, y).backward()
        opt.step()
        opt.zero_grad()


@faulty("inplace-modified")
def fused_step_between_two_backwards(bug):
    model = network()
    opt = torch.optim.Adam(model.parameters(), foreach=True)
    for x, y in batches():
        opt.zero_grad()
        logits = model(x)
        logits.square().mean().backward(retain_graph=True)
        opt.step()  # <-
        update(opt, F.cross_entropy(logits if bug else model(x), y))


@faulty("inplace-modified")
def queue_updated_before_backward(bug):
    model, opt = classifier()
    queue = torch.randn(3, 7)
    for x, y in batches():
        logits = model(x) @ (queue if bug else queue.clone())
        queue[:, 0] = 1  # <-
        update(opt, F.cross_entropy(logits, y))


@faulty("index-range")
def label_out_of_range(bug):
    model, opt = classifier()
    for step, (x, y) in enumerate(batches()):
        labels = y + (bug and step == 3)
        update(opt, F.cross_entropy(model(x), labels))  # <-


@faulty("backward-error")
def backward_on_a_vector(bug):
    model, opt = classifier()
    for x, y in batches():
        F.cross_entropy(model(x), y, reduction="none" if bug else "mean").backward()  # <-
        opt.step()
        opt.zero_grad()
