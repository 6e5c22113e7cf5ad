"""Training under Hugging Face's Trainer, accelerate and Lightning. Every model is built from a config.

The frameworks are optional and slow to import, so each program imports its own.
"""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from tests.programs.training.common import batches, classifier, faulty, network


def llama():
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=20, use_cache=False, **sizes))


def trainer_of(model, optimiser=None, kind=None, **options):
    """A Trainer, or one of the subclass `kind`, that takes four steps and writes to the working folder."""
    import transformers

    data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(20, (16, 6))]
    quiet = {"report_to": "none", "save_strategy": "no", "disable_tqdm": True, "use_cpu": True}
    arguments = transformers.TrainingArguments(
        ".", max_steps=4, per_device_train_batch_size=2, learning_rate=1e-2, **quiet, **options
    )
    return (kind or transformers.Trainer)(model, arguments, train_dataset=data, optimizers=(optimiser, None))


@faulty("not-optimised")
def trainer_with_a_new_head(bug):
    model = llama()
    optimiser = torch.optim.AdamW(model.parameters()) if bug else None
    model.lm_head = nn.Linear(16, 20)  # <-
    trainer_of(model, optimiser).train()


@faulty("loss-input")
def trainer_with_a_loss_of_its_own(bug):
    import transformers

    class Trainer(transformers.Trainer):
        def compute_loss(self, model, inputs, **kwargs):
            logits = model(inputs["input_ids"]).logits
            logits = logits.softmax(-1) if bug else logits  # <-
            return F.cross_entropy(logits[:, :-1].flatten(0, 1), inputs["labels"][:, 1:].flatten())

    model = llama()
    trainer_of(model, kind=Trainer).train()


def lora(*, both_factors_are_zero):
    import peft

    model = peft.get_peft_model(llama(), peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"]))
    for name, parameter in model.named_parameters():
        if both_factors_are_zero and "lora_A" in name:
            nn.init.zeros_(parameter)
    return model


def checkpointing_trainer_of(model, *, reentrant):
    return trainer_of(
        model,
        gradient_accumulation_steps=2,
        warmup_steps=1,
        gradient_checkpointing=True,
        gradient_checkpointing_kwargs={"use_reentrant": reentrant},
    )


@faulty("zero-gradient")
def trainer_with_lora_reentrant(bug):
    model = lora(both_factors_are_zero=bug)
    checkpointing_trainer_of(model, reentrant=True).train()


@faulty("zero-gradient")
def trainer_with_lora_not_reentrant(bug):
    model = lora(both_factors_are_zero=bug)
    checkpointing_trainer_of(model, reentrant=False).train()


def accelerated():
    """An accelerator, and the model, optimiser and data that it has prepared."""
    import accelerate

    model, opt = classifier()
    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2, mixed_precision="bf16")
    data = DataLoader(list(zip(torch.randn(44, 4), torch.randint(3, (44,)), strict=True)), batch_size=4)
    return accelerator, *accelerator.prepare(model, opt, data)


@faulty("misplaced-clip")
def accelerate_with_a_late_clip(bug):
    accelerator, model, opt, data = accelerated()
    for x, y in data:
        with accelerator.accumulate(model):
            accelerator.backward(F.cross_entropy(model(x), y))
            if bug:
                opt.step()
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 0.01)  # <-
            if not bug:
                opt.step()
            opt.zero_grad()


@faulty("discarded-gradient")
def accelerate_with_the_model_cleared(bug):
    accelerator, model, opt, data = accelerated()
    for x, y in data:
        with accelerator.accumulate(model):
            accelerator.backward(F.cross_entropy(model(x), y))
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 0.01)
            opt.step()
            (model if bug else opt).zero_grad()  # <-


def lightning_base():
    """A LightningModule around the network that lacks only its `training_step`."""
    import lightning

    class Base(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = network()

        def validation_step(self, batch):
            self.log("accuracy", (self.model(batch[0]).argmax(1) == batch[1]).float().mean())

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    return Base


def fit(module, **options):
    import lightning

    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    data = DataLoader(list(batches(5)), batch_size=None)
    lightning.Trainer(accelerator="cpu", max_epochs=2, **quiet, **options).fit(module, data, data)


@faulty("not-optimised")
def lightning_with_a_plain_list(bug):
    class Classifier(lightning_base()):
        def __init__(self):
            super().__init__()
            self.last = (list if bug else nn.ModuleList)([nn.Linear(3, 3)])  # <-

        def training_step(self, batch):
            loss = F.cross_entropy(self.last[0](self.model(batch[0])), batch[1])
            self.log("loss", loss)
            return loss

    fit(Classifier(), accumulate_grad_batches=2, gradient_clip_val=0.01, precision="bf16-mixed")


@faulty("stale-gradient")
def lightning_by_hand(bug):
    class Classifier(lightning_base()):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False

        def training_step(self, batch):
            loss = F.cross_entropy(self.model(batch[0]), batch[1])
            self.log("loss", loss)
            if not bug:
                self.optimizers().zero_grad()
            self.manual_backward(loss)  # <-
            self.optimizers().step()

    fit(Classifier())
