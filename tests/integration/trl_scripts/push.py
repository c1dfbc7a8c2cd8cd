"""A push to the Hub, with TRL's own config whichever trainer it is given to."""

from datasets import Dataset
from trl import GRPOConfig

from ramet.trl import GRPOTrainer


def first_token(completion_ids, **_):
    return [float(ids[0]) for ids in completion_ids]


args = GRPOConfig(
    "push",
    max_steps=2,
    learning_rate=1e-2,
    num_generations=4,
    per_device_train_batch_size=4,
    max_completion_length=6,
    logging_steps=1,
    use_cpu=True,
    bf16=False,
    push_to_hub=True,
    hub_model_id="pushed",
    hub_private_repo=True,
)
trainer = GRPOTrainer("../model", first_token, args, Dataset.from_dict({"prompt": ["Up", "Down"]}))
trainer.train()
trainer.save_model()
trainer.push_to_hub(dataset_name="directions")
assert trainer.hub_model_id == "tester/pushed"
trainer.save_state()
