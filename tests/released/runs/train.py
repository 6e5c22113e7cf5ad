import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))
optimiser = torch.optim.Adam(model.parameters())
for x in torch.arange(36.0).sin().view(3, 4, 3):
    optimiser.zero_grad()
    model(x).square().mean().backward()
    optimiser.step()
