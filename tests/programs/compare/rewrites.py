"""One small training run, and rewrites of it that the words on its command line choose."""

import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

words = set(sys.argv[1:])


class Block(nn.Module):
    def __init__(self, slope):
        super().__init__()
        self.inner, self.outer, self.slope = nn.Linear(8, 16), nn.Linear(16, 8), slope

    def forward(self, x):
        hidden = self.inner(x)
        hidden = F.dropout(hidden * (self.slope * hidden).sigmoid(), 0.2 if "more-dropout" in words else 0.1)
        return x + self.outer(hidden)  # <- slope


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(11, 8), nn.Linear(8, 11)
        self.blocks = nn.ModuleList([Block(1.0), Block(1.7 if "slope" in words else 1.0)])

    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if "checkpoint" in words else block(x)
        x = F.dropout(x, 0.1) if "one-more-dropout" in words else x
        return self.head(0.5 * x + 0.5 * x.detach() if "half-cut" in words else x)


class Wrapper(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, tokens):
        return self.net(tokens)


torch.manual_seed(1 if "other-start" in words else 0)
model = nn.Linear(3, 3) if "other-model" in words else Model()
if "tied" in words:
    model.head.weight = model.embed.weight
device = "cuda" if "cuda" in words else "cpu"
model.to(device)
model = Wrapper(model) if "wrapped" in words else model
rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
if ranks > 1:
    dist.init_process_group("gloo")
if "ddp" in words:
    model = nn.parallel.DistributedDataParallel(model)
if "fsdp" in words:
    from torch.distributed.fsdp import fully_shard

    model = fully_shard(model, mesh=dist.init_device_mesh("cpu", (ranks,)))
trained = [one for name, one in model.named_parameters() if not ("no-head" in words and "head" in name)]
rate = 2e-5 if "slow" in words else 0.02 if "faster" in words else 0.01
optimiser = torch.optim.AdamW(trained, lr=rate, weight_decay=0.01 * ("no-decay" not in words), fused="fused" in words)
data = torch.Generator().manual_seed(2 if "other-data" in words else 0)
for tokens in torch.randint(11, (5, 8, 6), generator=data):
    targets = tokens.roll(1, 1).masked_fill(torch.arange(6) > torch.arange(8)[:, None], -100)
    order = torch.arange(8).flip(0) if "reversed" in words else torch.arange(8)
    pieces = order.chunk(ranks)[rank].chunk(2 if "accumulate" in words else 1)
    if "stale" not in words:
        optimiser.zero_grad()
    for rows in pieces:
        with torch.autocast("cpu", enabled="bfloat16" in words):
            logits = model(tokens[rows].to(device)).cpu()
        count = (targets[rows] >= 0).sum() * len(pieces) if "mean-of-means" in words else (targets >= 0).sum()
        loss = F.cross_entropy(logits.float().flatten(0, 1), targets[rows].flatten(), reduction="sum") / count
        loss = loss + model.head.weight.square().mean() if "penalty" in words else loss
        (loss * (1 if "unscaled" in words else ranks)).backward()
    if "clip" in words:
        nn.utils.clip_grad_norm_(model.parameters(), 0.01)
    optimiser.step()
