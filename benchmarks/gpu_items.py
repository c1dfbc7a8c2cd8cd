"""The measurements that gpu.py runs, each in its own process. Every model is made here."""

import argparse
import json
import random
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from unittest.mock import patch

import torch
from step_speed import HERE, read_lines
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

import ramet
from ramet.inference.base import SamplingParams
from ramet.inference.build import build_engine
from ramet.launch.device import resolve_device_config
from ramet.launch.learner_rank import LearnerRank
from ramet.launch.memory import peak_memory
from ramet.models.device import GIGABYTE, use_device
from ramet.models.loading import load_policy, read_size
from ramet.trainer.trainer import TrainerState

FIELDS = [
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
]
SHAPES = {
    "1.5B": (151_936, 1536, 8960, 28, 12),
    "0.5B": (151_936, 896, 4864, 24, 14),
    "toy": (1000, 64, 128, 2, 4),
}
"""Qwen2.5's two sizes, and a toy."""
SAMPLES = 8
END = "<end>"


@dataclass(frozen=True)
class Bench:
    file: Path
    scratch: Path
    toy: bool

    @property
    def device(self) -> str:
        return "cpu" if self.toy else "cuda"

    @property
    def workload(self) -> tuple[int, int, int]:
        """The prompts, the tokens of each, and the tokens of a sample."""
        return (4, 20, 12) if self.toy else (64, 200, 512)

    def settings(self) -> dict[str, object]:
        return {"device": self.device, "precision": "bf16", "rollout.compile": True}

    def record(self, **figures: object) -> None:
        earlier = json.loads(self.file.read_text()) if self.file.exists() else {}
        rounded = {k: round(v, 3) if isinstance(v, float) else v for k, v in figures.items()}
        self.file.write_text(json.dumps(earlier | rounded))

    def random_model(self, shape: str) -> str:
        """Its token i is the word `wi`, so that a prompt has as many tokens as words."""
        shape = "toy" if self.toy else shape
        path = self.scratch / shape
        if not (path / "tokenizer.json").exists():
            words = [END, *(f"w{i}" for i in range(1, SHAPES[shape][0]))]
            core = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, END))
            core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
            save_model(path, shape, core, self.device)
        return str(path)

    def prompts(self, steps: int) -> list[str]:
        count, length, _ = self.workload
        draw = random.Random(0)
        return [" ".join(f"w{t}" for t in random_ids(draw, length)) for _ in range(steps * count)]


def save_model(path: Path, shape: str, tokenizer: Tokenizer, device: str) -> None:
    """Llama's class with Qwen2's sizes, since transformers gives a Qwen2 its own tokenizer."""
    sizes = dict(zip(FIELDS, SHAPES[shape], strict=True))
    sizes |= {"num_key_value_heads": 2, "tie_word_embeddings": True}
    config = AutoConfig.for_model("llama", **sizes, bos_token_id=None, eos_token_id=0)
    torch.manual_seed(0)
    with torch.device(device):
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(path)
    wrapped = PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=END, pad_token=END)
    wrapped.save_pretrained(path)


def random_ids(draw: random.Random, length: int) -> tuple[int, ...]:
    return tuple(draw.choices(range(1, 1000), k=length))


def time_generation(bench: Bench, shape: str, requests: list[tuple[tuple[int, ...], int]]) -> None:
    """The requests run twice, with an update between. Only the first run captures graphs."""
    path, config = bench.random_model(shape), ramet.load_config(None, bench.settings())
    placed = resolve_device_config(config, read_size(path, trusted=False))
    use_device(placed.device)
    policy = load_policy(path, placed.device, kernels=placed.kernels, dtype=placed.dtype)
    limits = placed.memory.limits
    start = time.perf_counter()
    engine = build_engine(policy.frozen_copy(placed.dtype), limits, str, "native", compiles=True)
    bench.record(
        device=placed.name,
        attention=policy.kernels.paged,
        graphs=engine.runner.graphs is not None,
        start_seconds=time.perf_counter() - start,
    )
    for version, name in enumerate(("first_tokens_per_second", "tokens_per_second")):
        start, finished = time.perf_counter(), {}
        engine.update_weights(policy.weights().items())
        for number, (prompt, tokens) in enumerate(requests):
            engine.add_request(number, prompt, SamplingParams(tokens, (version, number)))
        while len(finished) < len(requests):
            finished |= engine.step()
        engine.sleep()
        tokens = sum(len(completion.token_ids) for completion in finished.values())
        bench.record(**{name: round(tokens / (time.perf_counter() - start))})


def generation(bench: Bench) -> None:
    (count, length, tokens), draw = bench.workload, random.Random(0)
    prompts = [random_ids(draw, length) for _ in range(count)]
    time_generation(bench, "1.5B", [(prompt, tokens) for prompt in prompts for _ in range(SAMPLES)])


def nano(bench: Bench) -> None:
    """nano-vllm's workload: unrelated prompts, with lengths in and out drawn uniformly."""
    count, lengths = (8, range(5, 30)) if bench.toy else (256, range(100, 1025))
    draw = random.Random(0)
    requests = [
        (random_ids(draw, draw.choice(lengths)), draw.choice(lengths)) for _ in range(count)
    ]
    time_generation(bench, "0.5B", requests)


def step(bench: Bench) -> None:
    """The second step of a real run on the workload of `generation`, with all weights trained."""
    count, _, tokens = bench.workload
    rows, out = bench.scratch / "prompts.jsonl", bench.scratch / "step"
    rows.write_text("".join(json.dumps({"question": text}) + "\n" for text in bench.prompts(2)))
    settings = {
        "model": bench.random_model("1.5B"),
        "out": str(out),
        "steps": 2,
        "task.train": str(rows),
        "task.holdout": 0,
        "task.frame": "raw",
        "task.prompt": "{question}",
        "task.reward": f"{HERE / 'coin.py'}:flip",
        "task.workers": 0,
        "eval.every": 0,
        "checkpoint.keep": 0,
        "rollout.prompts": count,
        "rollout.samples": SAMPLES,
        "rollout.max_tokens": tokens,
    }
    # Saving would write 25 GB, and take longer than the steps.
    with patch.object(TrainerState, "_write"), patch.object(LearnerRank, "export"):
        ramet.train(ramet.load_config(None, bench.settings() | settings))
    _, first, second = read_lines(out / "metrics.jsonl")
    bench.record(
        first_seconds=first["time/step"],
        seconds=second["time/step"],
        generating_seconds=second["time/rollout"],
        updated_tokens_per_second=round(second["tokens/completion"] / second["time/update"]),
        logprob_gap=second["train/logprob_gap"],
        peak_gb=peak_memory(torch.device(bench.device)) / GIGABYTE,
    )


def trl(bench: Bench) -> None:
    """The second step of TRL's GRPOTrainer, with the model and the prompts of `step`."""
    import trl_grpo

    use_device(
        torch.device("cpu" if bench.toy else "cuda:0")
    )  # It spares TRL cuDNN's planning too.
    count, _, tokens = bench.workload
    job = {"model": bench.random_model("1.5B"), "steps": 2, "texts": bench.prompts(2)}
    job |= {"bf16": True, "cpu": bench.toy}
    job |= {"prompts": count, "samples": SAMPLES, "max_tokens": tokens}
    (bench.scratch / "job.json").write_text(json.dumps(job))
    names = iter(("first_seconds", "seconds"))
    trl_grpo.main(bench.scratch, lambda seconds: bench.record(**{next(names): seconds}))
    bench.record(peak_gb=peak_memory(torch.device(bench.device)) / GIGABYTE)


def countdown(bench: Bench) -> None:
    """A model of 0.9 million random weights, with a token for each byte, learns Countdown."""
    out = bench.scratch / "countdown"
    settings = {"out": str(out), "device": bench.device}
    if bench.toy:
        settings |= {"precision": "fp32"}
    ramet.train(ramet.load_config(HERE / "gpu_countdown.toml", settings))
    start, *steps = read_lines(out / "metrics.jsonl")
    early, late = (fmean(row["train/correct"] for row in part) for part in (steps[:5], steps[-5:]))
    bench.record(
        random_pass_at_1=start["base/pass@1"],
        warm_pass_at_1=start["eval/pass@1"],
        final_pass_at_1=steps[-1]["eval/pass@1"],
        correct_in_first_steps=early,
        correct_in_last_steps=late,
    )
    if not late > early:
        sys.exit("RL did not raise the share of correct responses.")


if __name__ == "__main__":
    items = {item.__name__: item for item in (countdown, generation, nano, step, trl)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("item", choices=items)
    parser.add_argument("out", type=Path)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--toy", action="store_true")
    options = parser.parse_args()
    items[options.item](Bench(options.out / f"{options.item}.json", options.scratch, options.toy))
