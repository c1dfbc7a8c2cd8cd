"""What episodes cost. docs/benchmarks.md gives the figures.

`turns` times a step of four turns against one of a single turn with the same sampled tokens.
`waiting` times 64 environments that each wait a second in every turn. `tools` teaches
SmolLM2-135M-Instruct to call a tool, under Qwen2.5's template, and then times a step of one script
under TRL and under ramet.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from importlib import import_module
from importlib.util import find_spec
from itertools import count, pairwise
from pathlib import Path

from coin import flip

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WAITING = """
import time, ramet

class Waiting(ramet.Environment):
    def __init__(self, seconds):
        self.seconds = seconds

    def reset(self, problem, seed):
        return "Say something."

    def step(self, reply):
        time.sleep(self.seconds)
        return ramet.Step("Go on.", len(reply) % 2)
"""


def second_step(settings: dict, folder: Path, **objects) -> dict:
    import ramet

    usual = {"steps": 2, "eval.every": 0, "checkpoint.keep": 0, "precision": "fp32", "out": folder}
    return ramet.train(usual | settings, **objects).history[2]


def turns(scratch: Path) -> None:
    """Each episode has another length, from 18 to 46 tokens a turn, so its turns end apart."""
    from dataclasses import replace

    import ramet
    from ramet.rollout.client import ModelClient
    from ramet.rollout.renderer import Renderer
    from ramet.rollout.worker import LocalRolloutWorker

    class Prodding(ramet.Environment):
        def reset(self, problem, seed):
            return problem["question"]

        def step(self, reply):
            return ramet.Step("Go on.")

    params, start, numbers = LocalRolloutWorker.sampling_params, ModelClient.__init__, count()

    def endless(worker, request, index):
        unlimited = replace(params(worker, request, index), stop_token_ids=frozenset())
        if worker.mix[request.problem.task].config.has_episodes():
            return unlimited
        return replace(unlimited, max_tokens=4 * (18 + 4 * index))

    def staggered(client, *given):
        start(client, *given)
        length = 18 + 4 * (next(numbers) % 8)
        client.limits = client.limits.model_copy(update={"max_turn_tokens": length})

    LocalRolloutWorker.sampling_params, ModelClient.__init__ = endless, staggered
    Renderer.ends = lambda *_: False
    rows = [{"question": f"Tell a long story about a town with {n} bridges."} for n in range(20)]
    sizes = {"rollout": {"prompts": 2, "samples": 8, "max_tokens": 200}, "task.holdout": 0}
    given = {"train_dataset": rows, "reward_funcs": flip}
    one = second_step(sizes, scratch / "one", **given)
    four = second_step(
        sizes | {"rollout.max_turns": 4}, scratch / "four", environment=Prodding, **given
    )
    for name, row in (("One turn", one), ("Four turns", four)):
        times = ", ".join(
            f"{kind} {row[f'time/{kind}']:.1f} s" for kind in ("rollout", "update", "step")
        )
        print(f"{name}: {row['tokens/completion']} sampled tokens; {times}")
    print(f"Four turns take {four['time/step'] / one['time/step']:.2f} times as long.")


def waiting(scratch: Path) -> None:
    sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
    (scratch / "waiting.py").write_text(WAITING)
    settings = {
        "model": import_module("helpers.tiny").save_tiny(scratch / "tiny"),
        "task.environment": f"{scratch}/waiting.py:Waiting",
        "rollout": {"prompts": 8, "samples": 8, "max_turns": 4, "max_turn_tokens": 16},
    }
    quick, slow = (
        second_step(settings | {"task.options.seconds": s}, scratch / f"run-{s}") for s in (0, 1)
    )
    added = (slow["time/rollout"] - quick["time/rollout"]) / slow["train/turns"]
    print(
        f"64 episodes of 4 turns take {quick['time/rollout']:.2f} s, and "
        f"{slow['time/rollout']:.2f} s if each turn waits a second: {added:.2f} s more a turn."
    )


def multiply(a: int, b: int) -> int:
    """Multiplies two whole numbers.

    Args:
        a: The first number.
        b: The second number.
    """
    return a * b


def products(size: int, seed: int) -> list[tuple[int, int, dict]]:
    rng = random.Random(seed)
    pairs = [(rng.randint(11, 999), rng.randint(11, 999)) for _ in range(size)]
    return [(a, b, {"role": "user", "content": f"What is {a} times {b}?"}) for a, b in pairs]


def teach_calling(scratch: Path) -> Path:
    from transformers import AutoTokenizer

    import ramet

    tokenizer, rows = AutoTokenizer.from_pretrained(MODEL), []
    templates = Path(find_spec("trl").origin).with_name("chat_templates")
    tokenizer.chat_template = (templates / "qwen2_5.jinja").read_text()
    for a, b, question in products(200, 0):
        call = {"function": {"name": "multiply", "arguments": {"a": a, "b": b}}}
        replies = [
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "content": str(a * b)},
            {"role": "assistant", "content": f"The product is {a * b}."},
        ]
        rows.append({"question": question["content"], "episode": [question, *replies]})
    settings = {"algorithm.name": "sft", "steps": 12, "rollout.prompts": 3, "optim.lr": 2e-4}
    settings |= {"out": scratch / "taught", "checkpoint.keep": 0}
    model = ramet.train(settings, train_dataset=rows, tools=[multiply], tokenizer=tokenizer).out
    tokenizer.save_pretrained(model / "model")  # With the template as TRL knows it.
    return model / "model"


def time_trainer(module: str, model: str, out: str) -> None:
    from datasets import Dataset
    from transformers import TrainerCallback

    trl, ends = import_module(module), []

    class Timer(TrainerCallback):
        def on_step_end(self, *_, **__):
            ends.append(time.perf_counter())

    def reward(completions, **_):
        return [flip(str(completion), {}) for completion in completions]

    args = trl.GRPOConfig(
        out,
        max_steps=3,
        gradient_accumulation_steps=2,
        max_completion_length=128,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        save_strategy="no",
        logging_steps=1,
    )
    rows = Dataset.from_list([{"prompt": [question]} for *_, question in products(20, 1)])
    trainer = trl.GRPOTrainer(model, reward, args, rows, callbacks=[Timer()], tools=[multiply])
    trainer.train()
    logs = [own for own in trainer.state.log_history if "reward" in own][1:]
    found = {
        key: [own[key] for own in logs]
        for key in ("tools/call_frequency", "completions/mean_length")
    }
    seconds = [round(end - start, 1) for start, end in pairwise(ends)]
    Path(out, "figures.json").write_text(json.dumps({"seconds": seconds, **found}))


def tools(scratch: Path, trl_python: str) -> None:
    model, seconds = teach_calling(scratch), {}
    for module, python in (("trl", trl_python), ("ramet.trl", sys.executable)):
        out = scratch / module
        subprocess.run([python, __file__, "time", module, model, out], check=True, stdout=2)
        figures = json.loads((out / "figures.json").read_text())
        seconds[module] = min(figures["seconds"])
        print(module, figures, flush=True)
    print(f"ramet is {seconds['trl'] / seconds['ramet.trl']:.1f} times as fast as TRL.")


if __name__ == "__main__" and sys.argv[1:2] == ["time"]:
    time_trainer(*sys.argv[2:])
elif __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["turns", "waiting", "tools"])
    parser.add_argument("--trl-python", default=".venv-trl/bin/python")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if options.what == "tools":
            tools(Path(folder), options.trl_python)
        else:
            {"turns": turns, "waiting": waiting}[options.what](Path(folder))
