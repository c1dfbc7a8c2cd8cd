"""How much of the saving that perfect overlap would give an asynchronous run gets.

A small random model and a reward that sleeps, with one thread for each process.
docs/benchmarks.md gives the figures.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import fmean

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
from helpers.runs import SETTINGS
from helpers.tiny import read_rows, save_tiny, write_rows

REWARD = "import time\ndef score(r, p):\n    time.sleep(0.1)\n    return sum(r.encode()) % 7"
STEPS, UNTIMED = 16, 3


def seconds(mode: str) -> dict[str, float]:
    flags = [f"--out={mode}", f"--cluster.mode={mode}", f"--steps={STEPS}", "--optim.lr=1e-5"]
    flags += ["--eval.every=0", "--checkpoint.every=0", "--optim.epochs=4"]
    command = [sys.executable, "-m", "ramet", "train", "my.toml", *flags]
    subprocess.run(command, check=True, capture_output=True)
    rows = read_rows(Path(mode, "metrics.jsonl"))[1 + UNTIMED :]
    return {
        name: fmean(row[f"time/{name}"] for row in rows) for name in ("step", "rollout", "update")
    }


if __name__ == "__main__":
    os.environ["OMP_NUM_THREADS"] = "1"
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        sizes = {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6}
        Path("my.toml").write_text(SETTINGS.format(model=save_tiny("model", **sizes)))
        Path("reward.py").write_text(REWARD)
        write_rows(
            Path("rows.jsonl"), [{"question": f"{i}+1?", "answer": i + 1} for i in range(99)]
        )
        serial, overlapped = seconds("sync"), seconds("async")
    saved = serial["step"] - overlapped["step"]
    possible = min(serial["rollout"], serial["update"])
    print(
        f"sync:  {serial['step']:.2f} s a step ({serial['rollout']:.2f} + {serial['update']:.2f})"
    )
    print(f"async: {overlapped['step']:.2f} s a step")
    print(f"{saved / possible:.0%} of the possible {possible:.2f} s saved")
