"""Sound loops that clip in an unusual way."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.programs.training.common import batches, classifier, sound


@sound
def spikes_are_clipped_and_skipped_and_the_norm_is_logged():
    model, opt = classifier()
    for step, (x, y) in enumerate(batches(12)):
        opt.zero_grad()
        (F.cross_entropy(model(x), y) * (1e4 if step % 4 == 0 else 1)).backward()
        if nn.utils.clip_grad_norm_(model.parameters(), 100.0) < 100:
            opt.step()
        nn.utils.clip_grad_norm_(model.parameters(), 1e9)


@sound
def a_limit_that_is_scaled_too_and_unscaling_by_hand():
    model, opt = classifier()
    scaler = torch.amp.GradScaler("cpu")
    for step, (x, y) in enumerate(batches()):
        opt.zero_grad()
        scaler.scale(F.cross_entropy(model(x), y)).backward()
        if step % 2:
            nn.utils.clip_grad_norm_(model.parameters(), 0.1 * scaler.get_scale())
            scaler.step(opt)
            scaler.update()
        else:
            torch._foreach_div_([p.grad for p in model.parameters()], scaler.get_scale())
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            opt.step()


@sound
def an_optimiser_that_clips_in_its_own_step():
    class Clipped(torch.optim.SGD):
        def step(self):
            nn.utils.clip_grad_norm_(model.parameters(), 0.01)
            super().step()

    model, _ = classifier()
    opt = Clipped(model.parameters(), lr=0.1)
    for x, y in batches():
        opt.zero_grad()
        F.cross_entropy(model(x), y).backward()
        opt.step()
