"""TRL's side of step_speed.py, run in TRL's own environment: reads job.json, writes trl.json."""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path

from coin import flip
from datasets import Dataset, Image
from transformers import (
    AutoModelForImageTextToText,
    AutoProcessor,
    BitsAndBytesConfig,
    TrainerCallback,
)
from trl import GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer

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
    seconds, tokens, starts = [], [], []

    def reward(completions, completion_ids, **_):
        tokens.append(sum(map(len, completion_ids)))
        return [flip(completion, {}) for completion in completions]

    class Timer(TrainerCallback):
        def on_step_begin(self, *_, **__):
            starts.append(time.time())

        def on_step_end(self, *_, **__):
            seconds.append(time.time() - starts[-1])
            on_step(seconds[-1])

    variant, load = job.get("variant", "grpo"), {"dtype": "float32"}
    size = len(job["pairs"]) if variant == "sft" else job["prompts"] * job["samples"]
    settings = {
        "output_dir": str(folder / "trl"),
        "max_steps": job["steps"],
        "per_device_train_batch_size": MICRO_BATCH,
        "gradient_accumulation_steps": size // MICRO_BATCH,
        "shuffle_dataset": False,
        "use_cpu": job["cpu"],
        "bf16": job["bf16"],
        "model_init_kwargs": load,
        "lr_scheduler_type": "constant",
        "save_strategy": "no",
        "report_to": "none",
        CHECKPOINTING: False,
    }
    sampling = {"num_generations": job["samples"], "max_completion_length": job["max_tokens"]}
    parts = {"train_dataset": Dataset.from_dict({"prompt": job["texts"]}), "callbacks": [Timer()]}
    if variant in ("lora", "nf4"):
        from peft import LoraConfig

        parts["peft_config"] = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
    if variant == "nf4":
        dtype = "bfloat16" if job["bf16"] else "float32"
        load["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
        )
    if "rows" in job:
        parts |= with_pictures(job)
        job["model"], settings["model_init_kwargs"] = parts.pop("model"), None
    if variant == "sft":
        parts["train_dataset"] = Dataset.from_list([*map(as_messages, job["pairs"])])
        trainer = SFTTrainer(job["model"], SFTConfig(**settings), **parts)
        answers = trainer.processing_class([pair["completion"] for pair in job["pairs"]])
        tokens += [sum(map(len, answers["input_ids"]))] * job["steps"]
    elif variant == "sdpo":
        from trl.experimental.sdpo import SDPOConfig, SDPOTrainer

        loss = {"distillation_mode": "topk_logits", "distillation_topk": 100}
        loss |= {"distillation_alpha": 0.5, "distillation_add_tail": True}
        config = SDPOConfig(**settings, **sampling, **loss)
        trainer = SDPOTrainer(job["model"], reward, config, **parts)
    else:
        trainer = GRPOTrainer(job["model"], reward, GRPOConfig(**settings, **sampling), **parts)
    trainer.train()
    assert len(seconds) == len(tokens) == job["steps"]
    timed = {"seconds": seconds, "tokens": tokens, "first_step": starts[0]}
    (folder / "trl.json").write_text(json.dumps(timed))


def with_pictures(job: dict) -> dict:
    """For picture_speed.py. TRL by itself would train the tower."""
    model = AutoModelForImageTextToText.from_pretrained(job["model"], dtype="float32")
    for part in (model.model.vision_model, model.model.connector):
        part.requires_grad_(job["tower"] == "trained")
    rows = [
        {"prompt": [{"role": "user", "content": row["question"]}], "image": row["image"]}
        for row in job["rows"]
    ]
    return {
        "model": model,
        "train_dataset": Dataset.from_list(rows).cast_column("image", Image()),
        "processing_class": AutoProcessor.from_pretrained(
            job["model"], padding_side="left", **job["processor"]
        ),
    }


def as_messages(pair: dict[str, str]) -> dict[str, list[dict[str, str]]]:
    roles = {"prompt": "user", "completion": "assistant"}
    return {key: [{"role": role, "content": pair[key]}] for key, role in roles.items()}


if __name__ == "__main__":
    main(Path(sys.argv[1]))
