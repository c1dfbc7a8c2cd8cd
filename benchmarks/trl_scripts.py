"""Runs the scripts in examples/trl under TRL and under ramet, changed only in their import.

It times both, from the start of Python to its end. It then gives ramet the rollouts of TRL's first
step, and compares the gradient that each hands to AdamW, and the change in the weights.
"""

import argparse
import json
import runpy
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SCRIPTS = Path(__file__).resolve().parents[1] / "examples" / "trl"


def watch_first_update(file: str, *, then_exit: bool) -> None:
    """Saves the gradient and the change of each weight, in the order of the optimiser's own."""
    import torch
    from torch.optim import optimizer

    before = {}

    def pre(adamw, *_) -> None:
        weights = (p for group in adamw.param_groups for p in group["params"])
        before.update({p: p.detach().clone() for p in weights if p.grad is not None})

    def post(adamw, *_) -> None:
        # The two group and name the weights differently. Each is known by where it starts.
        key = {p: (old.shape, round(old.double().sum().item(), 6)) for p, old in before.items()}
        torch.save([(key[p], p.grad, p.detach() - old) for p, old in before.items()], file)
        before.clear()
        for hook in hooks:
            hook.remove()
        if then_exit:
            raise SystemExit

    hooks = [
        optimizer.register_optimizer_step_pre_hook(pre),
        optimizer.register_optimizer_step_post_hook(post),
    ]


def record_trl() -> None:
    from trl import GRPOTrainer

    score = GRPOTrainer._calculate_rewards

    def recording(trainer, inputs, prompts, completions, ids):
        if not Path("rollouts.json").exists():
            Path("rollouts.json").write_text(json.dumps({"prompts": prompts, "ids": ids}))
        return score(trainer, inputs, prompts, completions, ids)

    GRPOTrainer._calculate_rewards = recording
    watch_first_update("trl.pt", then_exit=False)


def replay_in_ramet() -> None:
    from ramet.curriculum import problem_sampler
    from ramet.launch.local import ModelSetup
    from ramet.types import Completion

    recorded = json.loads(Path("rollouts.json").read_text())

    class Replay:
        name, generated = "replay", 0
        add_request = update_weights = sleep = staticmethod(lambda *_: None)

        def step(self):
            completions = (
                Completion((*ids,), (0.0,) * len(ids), 0.0, False) for ids in recorded["ids"]
            )
            return dict(enumerate(completions))

    def sampler(config, problems, *_):
        order = problem_sampler.ShuffledSampler(len(problems), "")
        prompts = [problem.row["prompt"] for problem in problems]
        order.draw = lambda _: [*dict.fromkeys(map(prompts.index, recorded["prompts"]))]
        return None, order

    ModelSetup.build_engine = lambda *_: Replay()
    problem_sampler._build_row_sampler = sampler
    watch_first_update("ramet.pt", then_exit=True)


def run(python: str, mode: str, script: Path, data: Path, folder: Path) -> float:
    text = script.read_text()
    copy = folder / f"{mode}_script.py"
    copy.write_text(
        text.replace("from ramet.trl import", "from trl import") if mode == "trl" else text
    )
    shutil.rmtree(folder / "runs", ignore_errors=True)  # ramet would not replace TRL's files.
    start = time.perf_counter()
    command = [python, __file__, mode, copy, data / "gsm8k" / "train.jsonl"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(done.stderr[-3000:])
    return time.perf_counter() - start


def differences(folder: Path) -> list[float]:
    """Of the gradients and of the weights' changes, as a share of the norm of TRL's."""
    import torch

    ours, theirs = (
        sorted(torch.load(folder / name), key=lambda own: own[0]) for name in ("ramet.pt", "trl.pt")
    )
    assert [own[0] for own in ours] == [own[0] for own in theirs], "The weights start differently."
    shares = []
    for part in (1, 2):
        a, b = (
            torch.cat([own[part].flatten() for own in every]).double() for every in (ours, theirs)
        )
        shares.append(float((a - b).norm() / b.norm()))
    return shares


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of public data sets")
    parser.add_argument("--trl-python", default=".venv-trl/bin/python")
    parser.add_argument("--scripts", nargs="+", type=Path, default=sorted(SCRIPTS.glob("*.py")))
    options = parser.parse_args()
    pythons = {"trl": str(Path(options.trl_python).absolute())}
    pythons |= dict.fromkeys(("ramet", "replay"), sys.executable)
    for script in options.scripts:
        with tempfile.TemporaryDirectory() as scratch:
            seconds = {
                mode: run(python, mode, script, options.data.resolve(), Path(scratch))
                for mode, python in pythons.items()
            }
            gradient, change = differences(Path(scratch))
        print(
            f"{script.name}: TRL {seconds['trl']:.0f} s, ramet {seconds['ramet']:.0f} s. The first "
            f"gradient differs by {gradient:.1e}, and the first change by {change:.1e}.",
            flush=True,
        )


if __name__ == "__main__":
    modes = {"trl": record_trl, "ramet": lambda: None, "replay": replay_in_ramet}
    if sys.argv[1:2] and sys.argv[1] in modes:
        modes[sys.argv[1]]()
        sys.argv = sys.argv[2:]
        runpy.run_path(sys.argv[0], run_name="__main__")
    else:
        main()
