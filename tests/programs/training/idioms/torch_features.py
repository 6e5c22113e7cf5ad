"""Sound loops that use the less common parts of torch."""

import copy
import io
import pickle
import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.programs.training.common import batches, classifier, network, sound, update


@sound
def masks_autocast_and_a_scaler_that_overflows():
    model, opt = classifier()
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**22)
    for x, y in batches(12):
        with torch.autocast("cpu", torch.float16):
            logits = F.pad(model(x), (0, 1), value=-float("inf"))
            loss = F.cross_entropy(logits, y)
        opt.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(opt)
        scaler.update()
    assert scaler.get_scale() < 2.0**22


@sound
def checkpoints_compilation_and_torchscript():
    model, opt = classifier()
    body, head = model
    compiled, traced = torch.compile(head, fullgraph=True), torch.jit.trace(body, torch.randn(5, 4))
    for x, y in batches():
        h = checkpoint(body, x.requires_grad_(), use_reentrant=True) + checkpoint(body, x, use_reentrant=False)
        update(opt, F.cross_entropy(compiled(h + traced(x)), y))


@sound
def backward_as_a_function():
    model, opt = classifier()
    head = model[1]
    for x, y in batches():
        torch.autograd.backward([F.cross_entropy(model(x), y), head.weight.square().sum()])
        opt.step()
        opt.zero_grad()


@sound
def closures():
    model = network()
    opt = torch.optim.LBFGS(model.parameters(), max_iter=3)
    for x, y in batches(2):

        def closure(x=x, y=y):
            opt.zero_grad()
            loss = F.cross_entropy(model(x), y)
            loss.backward()
            return loss

        opt.step(closure)


@sound
def an_unused_optimiser_and_a_skipped_batch():
    model, _unused = classifier()
    for x, y in batches():
        loss = F.cross_entropy(model(x), y)
        if not (loss / 0).isfinite():
            loss.backward()
        with torch.no_grad():
            for p in model.parameters():
                p -= 0.1 * p.grad
                p.grad = None


@sound
def function_transforms_sparse_and_quantised_tensors():
    model, opt = classifier()
    table = nn.Embedding(9, 4, sparse=True)
    for x, y in batches():
        rows = torch.func.vmap(torch.func.jacrev(model))(x)
        mixed = torch.sparse.mm(torch.eye(5).to_sparse(), table(y))
        torch.nested.nested_tensor([x, x[:2]], layout=torch.jagged).sum()
        torch.empty(3, device="meta").sin()
        update(opt, F.cross_entropy(model(mixed), y) + rows.square().mean())


@sound
def an_error_that_the_script_handles_and_state_that_it_saves():
    model, opt = classifier()
    for x, y in batches():
        try:
            model(x.T)
        except RuntimeError:
            update(opt, F.cross_entropy(model(x), y))
        torch.save((model.state_dict(), opt.state_dict()), io.BytesIO())
        model.double().float().load_state_dict(pickle.loads(pickle.dumps(copy.deepcopy(model))).state_dict())
    sys.exit()


@sound
def hard_samples_and_fake_quantisation():
    model, opt = classifier()
    body, head = model
    for x, y in batches():
        h = torch.fake_quantize_per_tensor_affine(body(x), 0.1, 0, -128, 127)
        update(opt, F.cross_entropy(F.gumbel_softmax(head(h), hard=True), y) + h.square().mean())


@sound
def data_loader_workers():
    model, opt = classifier()
    data = torch.utils.data.TensorDataset(torch.randn(20, 4), torch.randint(3, (20,)))
    for x, y in torch.utils.data.DataLoader(data, 5, shuffle=True, num_workers=1, multiprocessing_context="fork"):
        update(opt, F.cross_entropy(model(x), y))
