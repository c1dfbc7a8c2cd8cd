"""A reward model beside a function, with a KL term.

To stay small, the reward model is a relevance model: it scores how well a text fits a question.
"""

import torch
from datasets import Dataset

from ramet.trl import GRPOConfig, GRPOTrainer

TOPICS = ["tides", "rust", "thunder", "rainbows", "echoes", "frost", "earthquakes", "fog"]
dataset = Dataset.from_dict({"prompt": [f"Question: What causes {t}?\nAnswer:" for t in TOPICS]})


def brevity(completion_ids, **kwargs):
    return [-len(ids) / 48 for ids in completion_ids]


args = GRPOConfig(
    output_dir="runs/trl-reward-model",
    max_steps=3,
    beta=0.04,
    loss_type="grpo",
    temperature=0.8,
    num_generations=4,
    max_completion_length=48,
    reward_weights=[1.0, 0.2],
    logging_steps=1,
    use_cpu=not torch.cuda.is_available(),
    bf16=torch.cuda.is_available(),
)
trainer = GRPOTrainer(
    model="HuggingFaceTB/SmolLM2-135M-Instruct",
    reward_funcs=["cross-encoder/ms-marco-MiniLM-L6-v2", brevity],
    args=args,
    train_dataset=dataset,
)
trainer.train()
trainer.save_model()
print([entry["reward"] for entry in trainer.state.log_history if "reward" in entry])
