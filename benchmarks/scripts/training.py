"""A training script for the `diagnose` benchmark: `training.py LOOP STEPS [anomaly]`. It prints what it measured."""

import json
import resource
import sys
import tempfile
import time

import torch
from torch import nn
from torch.nn.functional import cross_entropy

TURN = 10  # steps, after which it waits for a line of input
clock: list[float] = []  # the CPU time at the end of each step


def tick() -> None:
    clock.append(time.process_time())
    if len(clock) % TURN == 0:
        print("turn", flush=True)
        sys.stdin.readline()


def transformer() -> nn.Module:
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(64, 4, 128, batch_first=True), 2)
    return nn.Sequential(encoder, nn.Flatten(), nn.Linear(16 * 64, 10))


def batches(steps: int, *shape: int):
    return ((torch.randn(shape), torch.randint(10, shape[:1])) for _ in range(steps))


def by_hand(model: nn.Module, data, *, autocast: bool = False) -> None:
    optimiser = torch.optim.AdamW(model.parameters(), lr=1e-4)
    for x, y in data:
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            loss = cross_entropy(model(x), y)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        tick()


def resnet18(steps: int) -> None:
    import torchvision

    by_hand(torchvision.models.resnet18(num_classes=10), batches(steps, 4, 3, 32, 32))


def with_trainer(steps: int) -> None:
    import transformers

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            tick()

    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=100, **sizes))
    data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(100, (512, 16))]
    with tempfile.TemporaryDirectory() as folder:
        quiet = {"report_to": "none", "save_strategy": "no", "disable_tqdm": True}
        arguments = transformers.TrainingArguments(folder, max_steps=steps, use_cpu=True, **quiet)
        transformers.Trainer(model, arguments, train_dataset=data, callbacks=[Clock()]).train()


def with_accelerate(steps: int) -> None:
    import accelerate

    accelerator, model = accelerate.Accelerator(cpu=True), transformer()
    model, optimiser = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=1e-4))
    for x, y in batches(steps, 8, 16, 64):
        with accelerator.accumulate(model):
            accelerator.backward(cross_entropy(model(x), y))
            accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimiser.step()
            optimiser.zero_grad()
        tick()


def with_lightning(steps: int) -> None:
    import lightning

    class Classifier(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = transformer()

        def training_step(self, batch):
            loss = cross_entropy(self.model(batch[0]), batch[1])
            self.log("loss", loss)
            return loss

        def on_train_batch_end(self, *args):
            tick()

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), lr=1e-4)

    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    anomaly = torch.is_anomaly_enabled()
    trainer = lightning.Trainer(accelerator="cpu", max_steps=steps, detect_anomaly=anomaly, **quiet)
    trainer.fit(Classifier(), batches(steps, 8, 16, 64))


LOOPS = {
    "resnet18": resnet18,
    "transformer": lambda steps: by_hand(transformer(), batches(steps, 8, 16, 64), autocast=True),
    "float32": lambda steps: by_hand(transformer(), batches(steps, 8, 16, 64)),
    "mlp": lambda steps: by_hand(
        nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 10)), batches(steps, 32, 16)
    ),
    "trainer": with_trainer,
    "accelerate": with_accelerate,
    "lightning": with_lightning,
}


def mean_step(first: int, last: int) -> float:
    return (clock[last] - clock[first]) / (last - first)


def main() -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    torch.autograd.set_detect_anomaly("anomaly" in sys.argv)
    steps = int(sys.argv[2])
    sys.stdin.readline()
    LOOPS[sys.argv[1]](steps)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(json.dumps({"early": mean_step(2, 30), "steady": mean_step(steps // 2, steps - 1), "peak": peak}), flush=True)


if __name__ == "__main__":
    main()
