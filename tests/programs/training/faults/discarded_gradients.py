"""Loops that clear gradients before any step has used them."""

import torch
import torch.nn.functional as F

from tests.programs.training.common import batches, classifier, faulty, network


@faulty("discarded-gradient")
def zeroed_in_place_before_the_step_after_logging(bug):
    model, opt = classifier()
    head = model[1]
    for x, y in batches():
        opt.zero_grad()
        F.cross_entropy(model(x), y).backward()
        print(head.weight.grad.norm())
        if bug:
            for p in model.parameters():
                p.grad.data.zero_()  # <-
        opt.step()


@faulty("discarded-gradient")
def cleared_inside_the_accumulation(bug):
    model, opt = classifier()
    head = model[1]
    for step, (x, y) in enumerate(batches(8)):
        if bug or step % 2 == 0:
            model.zero_grad()  # <-
        F.cross_entropy(model(x), y).backward()
        print(head.weight.grad.norm())
        if step % 2:
            opt.step()


@faulty("discarded-gradient")
def one_step_for_each_epoch(bug):
    model, opt = classifier()
    for _ in range(2):
        for x, y in batches(10):
            opt.zero_grad()  # <-
            F.cross_entropy(model(x), y).backward()
            if not bug:
                opt.step()
        if bug:
            opt.step()


@faulty("discarded-gradient")
def cleared_for_the_second_optimiser_by_the_first(bug):
    model = network()
    body, head = model
    first, second = (torch.optim.SGD(part.parameters(), lr=0.1) for part in (body, head))
    for x, y in batches():
        F.cross_entropy(model(x), y).backward()
        first.step()
        (model if bug else first).zero_grad()  # <-
        second.step()
        second.zero_grad()


@faulty("discarded-gradient")
def cleared_between_two_losses(bug):
    model, opt = classifier()
    for x, y in batches():
        opt.zero_grad()
        F.cross_entropy(model(x), y).backward()
        if bug:
            opt.zero_grad()  # <-
        model(-x).square().mean().backward()
        opt.step()
