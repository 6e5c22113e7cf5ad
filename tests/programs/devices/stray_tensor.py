"""A script that leaves a tensor on the CPU at step 3."""

import torch

device = "cuda" if torch.cuda.is_available() else "cpu"
model = torch.nn.LSTM(2, 2).to(device)
optimiser = torch.optim.Adam(model.parameters())
for step in range(4):
    target = torch.zeros(3, 2, device=device if step < 3 else None)  # <-
    (model(torch.randn(3, 2).to(device))[0] - target).square().mean().backward()
    optimiser.step()
    optimiser.zero_grad()
