"""Three steps of a model of 100 million parameters. Its arguments are the micro-batches, and what divides each loss."""

import sys

import torch
import torch.nn.functional as F
from torch import nn

pieces, divisor = map(int, sys.argv[1:])
torch.manual_seed(0)
blocks = (nn.TransformerEncoderLayer(768, 12, 3072, 0.0, "gelu", batch_first=True, norm_first=True) for _ in range(12))
model = nn.Sequential(nn.Embedding(10_000, 768), *blocks, nn.Linear(768, 10_000))
optimiser = torch.optim.AdamW(model.parameters(), lr=1e-4)
for batch in torch.randint(10_000, (3, 4, 64)):
    optimiser.zero_grad()
    for tokens in batch.chunk(pieces):
        (F.cross_entropy(model(tokens).flatten(0, 1), tokens.roll(-1, 1).flatten()) / divisor).backward()
    optimiser.step()
