"""A tiny language model under Hugging Face's Trainer, with the options that the words on its command line choose."""

import sys

import torch
import transformers

words = set(sys.argv[1:])
torch.manual_seed(0)
sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
attention = "sdpa" if "sdpa" in words else "eager"
config = transformers.LlamaConfig(
    vocab_size=20, use_cache=False, initializer_range=0.3, attn_implementation=attention, **sizes
)
model = transformers.LlamaForCausalLM(config)
if "unscaled-attention" in words:
    model.model.layers[1].self_attn.scaling = 1.0
rows = torch.randint(20, (16, 6), generator=torch.Generator().manual_seed(0))
data = [{"input_ids": ids, "labels": ids.masked_fill(torch.arange(6) > 1 + i % 5, -100)} for i, ids in enumerate(rows)]
pieces = 2 if "accumulate" in words else 1
arguments = transformers.TrainingArguments(
    ".",
    per_device_train_batch_size=4 // pieces,
    gradient_accumulation_steps=pieces,
    gradient_checkpointing="checkpoint" in words,
    report_to="none",
    save_strategy="no",
    disable_tqdm=True,
    use_cpu=True,
)
trainer = transformers.Trainer(model, arguments, train_dataset=data)
if "mean-of-means" in words:
    trainer.model_accepts_loss_kwargs = False
trainer.train()
