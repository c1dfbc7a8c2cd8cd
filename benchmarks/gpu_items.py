"""The measurements that gpu.py runs, each in its own process. Every model is made here."""

import argparse
import json
import math
import random
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace
from unittest.mock import patch

import reasoning as workload
import torch
from step_speed import HERE, read_lines
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

import ramet
from ramet.config import Config
from ramet.inference.base import SamplingParams
from ramet.inference.build import build_engine
from ramet.inference.offload import Offloader
from ramet.launch.device import resolve_device_config
from ramet.launch.learner_rank import OFFLOADED_SHARE, LearnerRank
from ramet.launch.memory import available_memory, peak_memory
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


def shape_of(kind: str, *sizes: int, **others: object) -> dict[str, object]:
    usual = {"model_type": kind, "num_key_value_heads": 2, "tie_word_embeddings": True}
    return usual | dict(zip(FIELDS, sizes, strict=True)) | others


def delta_net(heads: int, head_dim: int) -> dict[str, int]:
    counts = dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads"], heads)
    return counts | dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim"], head_dim)


SHAPES = {
    "1.5B": shape_of("llama", 151_936, 1536, 8960, 28, 12),
    "0.5B": shape_of("llama", 151_936, 896, 4864, 24, 14),
    "4B": {"model_type": "qwen3", **workload.QWEN3_4B},
    "hybrid": shape_of("qwen3_5_text", 248_320, 1024, 3584, 24, 8, **delta_net(16, 128)),
    "toy": shape_of("llama", 1000, 64, 128, 2, 4),
    "toy hybrid": shape_of("qwen3_5_text", 1000, 64, 128, 4, 4, head_dim=16, **delta_net(2, 16)),
}
"""The first two have Qwen2.5's sizes in Llama's class, since transformers gives a Qwen2 its own
tokenizer. The hybrid is a Qwen3.5 of 0.8B weights."""
SAMPLES = 8
END = "<end>"

Requests = list[tuple[tuple[int, ...], int]]
"""Each prompt, with the length of its response."""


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

    def start_clock(self, *_: object) -> None:
        """Tells gpu.py that the compiling is done, so the item's time limit starts."""
        self.file.with_suffix(".compiled").touch()

    def train(self, config: Config) -> None:
        ramet.train(config, callbacks=[SimpleNamespace(on_train_begin=self.start_clock)])

    def random_model(self, shape: str) -> str:
        """Its token i is the word `wi`, so that a prompt has as many tokens as words."""
        if self.toy:
            shape = "toy hybrid" if shape == "hybrid" else "toy"
        path = self.scratch / shape
        if not (path / "tokenizer.json").exists():
            words = [END, *(f"w{i}" for i in range(1, SHAPES[shape]["vocab_size"]))]
            core = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, END))
            core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
            save_model(path, shape, core, self.device)
        return str(path)

    def prompts(self, steps: int) -> list[str]:
        count, length, _ = self.workload
        draw = random.Random(0)
        return [" ".join(f"w{t}" for t in random_ids(draw, length)) for _ in range(steps * count)]


def save_model(path: Path, shape: str, tokenizer: Tokenizer, device: str) -> None:
    config = AutoConfig.for_model(**SHAPES[shape], bos_token_id=None, eos_token_id=0)
    torch.manual_seed(0)
    with torch.device(device):
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(path)
    wrapped = PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=END, pad_token=END)
    wrapped.save_pretrained(path)


def random_ids(draw: random.Random, length: int) -> tuple[int, ...]:
    return tuple(draw.choices(range(1, 1000), k=length))


def time_generation(
    bench: Bench, shape: str, requests: Requests, first_steps: float = math.inf
) -> None:
    """The requests run twice, with an update between, beside fp32 weights and their moments.

    The first run captures graphs and pins memory, and is cut short after `first_steps`.
    """
    path, config = bench.random_model(shape), ramet.load_config(None, bench.settings())
    placed = resolve_device_config(config, read_size(path, trusted=False))
    use_device(placed.device)
    policy = load_policy(path, placed.device, kernels=placed.kernels, dtype=placed.dtype)
    limits, weights = placed.memory.limits, policy.weights()
    start = time.perf_counter()
    engine = build_engine(policy.frozen_copy(placed.dtype), limits, str, "native", compiles=True)
    learner = [*weights.values(), *(torch.zeros_like(w) for w in 2 * [*weights.values()])]
    host_bytes = OFFLOADED_SHARE * available_memory(torch.device("cpu"))
    engine.offloader = Offloader(lambda: learner, engine.policy, lambda: host_bytes)
    bench.record(
        device=placed.name,
        attention=policy.kernels.paged,
        graphs=engine.runner.graphs is not None,
        start_seconds=time.perf_counter() - start,
    )
    bench.start_clock()
    for version, (prefix, most_steps) in enumerate([("first_", first_steps), ("", math.inf)]):
        start, before, steps, finished = time.perf_counter(), engine.generated, 0, 0
        engine.update_weights(weights.items())
        for number, (prompt, tokens) in enumerate(requests):
            engine.add_request(number, prompt, SamplingParams(tokens, (version, number)))
        while finished < len(requests) and steps < most_steps:
            finished, steps = finished + len(engine.step()), steps + 1
        cache_bytes = engine.scheduler.blocks.num_blocks * engine.runner.block_bytes
        engine.abort_requests()
        engine.sleep()
        speed = round((engine.generated - before) / (time.perf_counter() - start))
        bench.record(**{f"{prefix}tokens_per_second": speed})
    bench.record(steps=steps, cache_gb=cache_bytes / GIGABYTE)


def short_requests(bench: Bench) -> Requests:
    (count, length, tokens), draw = bench.workload, random.Random(0)
    prompts = [random_ids(draw, length) for _ in range(count)]
    return [(prompt, tokens) for prompt in prompts for _ in range(SAMPLES)]


def generation(bench: Bench) -> None:
    time_generation(bench, "1.5B", short_requests(bench))


def hybrid(bench: Bench) -> None:
    time_generation(bench, "hybrid", short_requests(bench))


def reasoning(bench: Bench) -> None:
    """The workload of reasoning.py. Random weights never stop, so each length is a limit."""
    draw, scale = random.Random(0), 100 if bench.toy else 1
    prompts = [
        random_ids(draw, workload.PROMPT_TOKENS)
        for _ in range(2 if bench.toy else workload.PROMPTS)
    ]

    def length() -> int:
        drawn = draw.lognormvariate(math.log(workload.MEDIAN), workload.SIGMA)
        return math.ceil(min(drawn, workload.MAX_TOKENS) / scale)

    requests = [(prompt, length()) for prompt in prompts for _ in range(workload.SAMPLES)]
    time_generation(bench, "4B", requests, first_steps=20)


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
        bench.train(ramet.load_config(None, bench.settings() | settings))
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

    bench.start_clock()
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
    bench.train(ramet.load_config(HERE / "gpu_countdown.toml", settings))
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
    functions = countdown, generation, hybrid, nano, reasoning, step, trl
    items = {item.__name__: item for item in functions}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("item", choices=items)
    parser.add_argument("out", type=Path)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--toy", action="store_true")
    options = parser.parse_args()
    items[options.item](Bench(options.out / f"{options.item}.json", options.scratch, options.toy))
