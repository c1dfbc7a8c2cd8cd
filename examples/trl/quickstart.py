"""TRL's quickstart: a model by name, one reward function and a data set of text prompts.

This and the scripts beside it also run under TRL, if `ramet.trl` in the import becomes `trl`.
"""

import torch
from datasets import Dataset

from ramet.trl import GRPOConfig, GRPOTrainer

PLACES = ["the station", "the library", "the harbour", "the market", "the bridge", "the school"]
posts = [
    f"POST: I lost my {thing} near {place} on Monday, and nobody has handed it in.\nTL;DR:"
    for thing in ("phone", "wallet", "umbrella", "bicycle")
    for place in PLACES
]
dataset = Dataset.from_dict({"prompt": posts})


def unique_letters(completions, **kwargs):
    return [float(len(set(completion))) for completion in completions]


args = GRPOConfig(
    output_dir="runs/trl-quickstart",
    max_steps=3,
    max_completion_length=48,
    logging_steps=1,
    use_cpu=not torch.cuda.is_available(),
    bf16=torch.cuda.is_available(),
)
trainer = GRPOTrainer(
    model="HuggingFaceTB/SmolLM2-135M-Instruct",
    reward_funcs=unique_letters,
    args=args,
    train_dataset=dataset,
)
trainer.train()
trainer.save_model()
print([entry["reward"] for entry in trainer.state.log_history if "reward" in entry])
