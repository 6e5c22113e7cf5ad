"""A training script for the `diagnose` benchmark: `training.py MODEL STEPS [anomaly]`. It prints what it measured."""

import json
import resource
import statistics
import sys
import time

import torch
from torch import nn


def build(name: str) -> tuple[nn.Module, torch.Tensor]:
    if name == "resnet18":
        from torchvision.models import resnet18

        return resnet18(num_classes=10), torch.randn(4, 3, 64, 64)
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(64, 4, 128, batch_first=True), 2)
    return nn.Sequential(encoder, nn.Flatten(), nn.Linear(16 * 64, 10)), torch.randn(8, 16, 64)


def main() -> None:
    torch.manual_seed(0)
    torch.autograd.set_detect_anomaly("anomaly" in sys.argv)
    model, batch = build(sys.argv[1])
    optimiser = torch.optim.AdamW(model.parameters(), lr=1e-4)
    seconds = []
    for _ in range(int(sys.argv[2])):
        started = time.perf_counter()
        with torch.autocast("cpu", torch.bfloat16):
            loss = nn.functional.cross_entropy(model(batch), torch.randint(10, (len(batch),)))
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        seconds.append(time.perf_counter() - started)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(json.dumps({"step": statistics.median(seconds), "peak": peak}))


if __name__ == "__main__":
    main()
