"""`diagnose` under Hugging Face's Trainer, accelerate and Lightning. Every model is built from a config."""

import os
from unittest import mock

import pytest

from tests.support.gallery import assert_clean, summary

pytestmark = pytest.mark.filterwarnings("ignore")

TRAINER = """
import os, peft, transformers

sizes = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2)
model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=20, use_cache=False, **sizes))
options, optimiser, Trainer = dict(), None, transformers.Trainer
{}
data = [dict(input_ids=ids, labels=ids) for ids in torch.randint(20, (16, 6))]
quiet = dict(report_to="none", save_strategy="no", disable_tqdm=True, use_cpu=True)
arguments = transformers.TrainingArguments(
    os.path.dirname(__file__), max_steps=4, per_device_train_batch_size=2, learning_rate=1e-2, **quiet, **options
)
Trainer(model, arguments, train_dataset=data, optimizers=(optimiser, None)).train()
"""
LORA = """
model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"]))
options = dict(gradient_accumulation_steps=2, warmup_steps=1, gradient_checkpointing=True)
options["gradient_checkpointing_kwargs"] = dict(use_reentrant={})
for name, parameter in model.named_parameters():
    if BUG and "lora_A" in name:
        nn.init.zeros_(parameter)
"""
RESIZED = """
optimiser = torch.optim.AdamW(model.parameters()) if BUG else None
model.lm_head = nn.Linear(16, 20)  # <-
"""
OWN_LOSS = """
class Trainer(Trainer):
    def compute_loss(self, model, inputs, **kwargs):
        logits = model(inputs["input_ids"]).logits
        logits = logits.softmax(-1) if BUG else logits  # <-
        return F.cross_entropy(logits[:, :-1].flatten(0, 1), inputs["labels"][:, 1:].flatten())
"""
ACCELERATE = """
import accelerate

accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2, mixed_precision="bf16")
data = torch.utils.data.DataLoader(list(zip(torch.randn(44, 4), torch.randint(3, (44,)))), batch_size=4)
model, opt, data = accelerator.prepare(model, opt, data)
for x, y in data:
    with accelerator.accumulate(model):
        accelerator.backward(F.cross_entropy(model(x), y))
        {}
"""
CLIP = "accelerator.sync_gradients and accelerator.clip_grad_norm_(model.parameters(), 0.01)"
LIGHTNING = """
import lightning

class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model, self.automatic_optimization = model, {automatic}
        {setup}

    def training_step(self, batch):
        loss = F.cross_entropy({logits}, batch[1])
        self.log("loss", loss)
        {rest}

    def validation_step(self, batch):
        self.log("accuracy", (self.model(batch[0]).argmax(1) == batch[1]).float().mean())

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())

quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
options = dict(accumulate_grad_batches=2, gradient_clip_val=0.01, precision="bf16-mixed") if {automatic} else dict()
data = torch.utils.data.DataLoader(list(batches(5)), batch_size=None)
lightning.Trainer(accelerator="cpu", max_epochs=2, **quiet, **options).fit(Classifier(), data, data)
"""


def lines(*statements):
    return "\n        ".join(statements)


LOOPS = {
    "Trainer, a new head": ("not-optimised", TRAINER.format(RESIZED)),
    "Trainer, a loss of its own": ("loss-input", TRAINER.format(OWN_LOSS)),
    "Trainer, LoRA, reentrant": ("zero-gradient", TRAINER.format(LORA.format(True))),
    "Trainer, LoRA, not reentrant": ("zero-gradient", TRAINER.format(LORA.format(False))),
    "accelerate, a late clip": (
        "misplaced-clip",
        ACCELERATE.format(lines("BUG and opt.step()", f"{CLIP}  # <-", "BUG or opt.step()", "opt.zero_grad()")),
    ),
    "accelerate, the model cleared": (
        "discarded-gradient",
        ACCELERATE.format(lines(CLIP, "opt.step()", "(model if BUG else opt).zero_grad()  # <-")),
    ),
    "Lightning, a plain list": (
        "not-optimised",
        LIGHTNING.format(
            automatic=True,
            setup="self.last = (list if BUG else nn.ModuleList)([nn.Linear(3, 3)])  # <-",
            logits="self.last[0](self.model(batch[0]))",
            rest="return loss",
        ),
    ),
    "Lightning, by hand": (
        "stale-gradient",
        LIGHTNING.format(
            automatic=False,
            setup="",
            logits="self.model(batch[0])",
            rest=lines(
                "BUG or self.optimizers().zero_grad()", "self.manual_backward(loss)  # <-", "self.optimizers().step()"
            ),
        ),
    ),
}


@pytest.fixture(autouse=True)
def fresh_accelerate():
    """It keeps its settings on its classes, and in the environment."""
    state = pytest.importorskip("accelerate.state")
    for name in ("lightning", "peft", "transformers"):
        pytest.importorskip(name)
    with mock.patch.dict(os.environ):
        yield
    state.AcceleratorState._reset_state(reset_partial_state=True)
    state.GradientState._reset_state()


@pytest.mark.parametrize("name", LOOPS)
def test_fault_and_mended_twin(diagnose, name):
    code, body = LOOPS[name]
    result = diagnose(body, "bug")
    assert [finding.code for finding in result.findings] == [code], summary(result)
    assert not diagnose.marked or result.findings[0].locations[0].line in diagnose.marked
    assert_clean(sound := diagnose(body))
    assert len(sound.notes) == 1, sound.notes
