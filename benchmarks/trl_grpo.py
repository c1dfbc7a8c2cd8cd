"""TRL's side of step_speed.py, run in TRL's own environment: reads job.json, writes trl.json."""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path

from coin import flip
from datasets import Dataset
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

MICRO_BATCH = 8
"""TRL's default. The rest of a step is accumulated, which takes less memory than one batch."""
CHECKPOINTING = next(
    name
    for name in ("activation_checkpointing", "gradient_checkpointing")
    if name in GRPOConfig.__dataclass_fields__
)
"""Transformers has renamed it."""


def main(folder: Path, on_step: Callable[[float], None] = lambda seconds: None) -> None:
    job = json.loads((folder / "job.json").read_text())
    seconds, tokens = [], []

    def reward(completions, completion_ids, **_):
        tokens.append(sum(map(len, completion_ids)))
        return [flip(completion, {}) for completion in completions]

    class Timer(TrainerCallback):
        def on_step_begin(self, *_, **__):
            self.start = time.perf_counter()

        def on_step_end(self, *_, **__):
            seconds.append(time.perf_counter() - self.start)
            on_step(seconds[-1])

    config = GRPOConfig(
        output_dir=str(folder / "trl"),
        max_steps=job["steps"],
        num_generations=job["samples"],
        max_completion_length=job["max_tokens"],
        per_device_train_batch_size=MICRO_BATCH,
        gradient_accumulation_steps=job["prompts"] * job["samples"] // MICRO_BATCH,
        shuffle_dataset=False,
        use_cpu=job["cpu"],
        bf16=job["bf16"],
        model_init_kwargs={"dtype": "float32"},
        lr_scheduler_type="constant",
        save_strategy="no",
        report_to="none",
        **{CHECKPOINTING: False},
    )
    problems = Dataset.from_dict({"prompt": job["texts"]})
    GRPOTrainer(job["model"], reward, config, problems, callbacks=[Timer()]).train()
    assert len(seconds) == len(tokens) == job["steps"]
    (folder / "trl.json").write_text(json.dumps({"seconds": seconds, "tokens": tokens}))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
