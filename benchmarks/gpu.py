"""`make gpu`: tests and measures ramet on one GPU, with no network.

Each item runs in a process of its own, within a time limit that starts once it has compiled. Its
log and its figures are written as it goes, so a failure costs only that item. With --toy it is
rehearsed on the CPU, at tiny sizes. vLLM's tests run where it is installed.
"""

import argparse
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

HERE = Path(__file__).resolve().parent
STAGES = [
    (("tests", "countdown"), 110),  # Neither is timed, so they share the card.
    (("generation",), 70),
    (("nano",), 60),
    (("hybrid",), 90),
    (("reasoning",), 300),
    (("step",), 110),
    (("trl",), 120),
    (("vllm",), 300),
]
"""Items and their seconds."""
COMPILING_SECONDS = 300
"""How long an item may take to load and compile. Tests compile as they go, and get all of it."""
FALLBACK = re.compile("cannot be|Falling back|Out of memory")
TARGETS = {
    "generation/tokens_per_second": 75_000,
    "reasoning/tokens_per_second": 5_500,
    "nano/tokens_per_second": 30_000,
    "step/updated_tokens_per_second": 30_000,
    "step/times_trl": 8,
}


def start(item: str, out: Path, scratch: str, toy: bool) -> subprocess.Popen:
    command = [sys.executable, HERE / "gpu_items.py", item, out, scratch, *["--toy"] * toy]
    if item == "tests":
        command = [sys.executable, "-m", "pytest", "-v", HERE.parent / "tests" / "gpu"]
        command += [] if toy else ["-k", "not [cpu", "--numprocesses", "6"]
    if item == "vllm":
        command = [sys.executable, "-m", "pytest", "-v", HERE.parent / "tests" / "with_vllm"]
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
    if toy:
        environment |= {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    for suffix in ("json", "compiled"):
        (out / f"{item}.{suffix}").unlink(missing_ok=True)
    with (out / f"{item}.log").open("w") as log:
        return subprocess.Popen(
            command, stdout=log, stderr=log, env=environment, start_new_session=True
        )


def finish(process: subprocess.Popen, compiled: Path, latest_start: float, seconds: float) -> str:
    """The seconds count from when the item makes the file `compiled`."""
    while process.poll() is None:
        start = compiled.stat().st_mtime if compiled.exists() else latest_start
        if time.time() > start + seconds:
            return "out of time"
        time.sleep(0.2)
    return "failed" if process.returncode else "done"


def kill(process: subprocess.Popen) -> None:
    """With its children, or they would keep the card's memory from the next item."""
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def report(item: str, outcome: str, out: Path, results: dict[str, object], toy: bool) -> None:
    file = out / f"{item}.json"
    figures = json.loads(file.read_text()) if file.exists() else {}
    new = {f"{item}/{name}": value for name, value in ({"outcome": outcome} | figures).items()}
    if "trl/seconds" in new and "step/seconds" in results:
        new["step/times_trl"] = round(new["trl/seconds"] / results["step/seconds"], 2)
    results |= new
    (out / "results.json").write_text(json.dumps(results, indent=1))
    for name, value in new.items():
        target = f" (the target on an H100 is {TARGETS[name]:,})" if name in TARGETS else ""
        print(f"{name:<34} {value}{'' if toy else target}", flush=True)
    lines = (out / f"{item}.log").read_text(errors="replace").splitlines()
    # A fallback is only a warning, and it explains a slow figure.
    shown = list(filter(FALLBACK.search, lines)) if outcome == "done" else lines[-12:]
    for line in shown:
        print(f"    {line[:200]}", flush=True)


def main() -> int:
    items = [item for stage, _ in STAGES for item in stage]
    usual = [item for item in items if item != "vllm" or find_spec("vllm")]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/gpu"), help="for logs and results")
    parser.add_argument("--items", nargs="+", choices=items, default=usual)
    parser.add_argument("--toy", action="store_true")
    options = parser.parse_args()
    has_gpu = [sys.executable, "-c", "import torch; exit(not torch.cuda.is_available())"]
    begun = time.monotonic()
    if not options.toy and subprocess.run(has_gpu, check=False).returncode:
        sys.exit("Torch finds no GPU. To rehearse on the CPU: make gpu FLAGS=--toy")
    out, results = options.out.resolve(), {}
    out.mkdir(parents=True, exist_ok=True)
    stretch = 3 if options.toy else 1
    with tempfile.TemporaryDirectory() as scratch:
        for stage, seconds in STAGES:
            chosen = [item for item in stage if item in options.items]
            processes = {item: start(item, out, scratch, options.toy) for item in chosen}
            limits = time.time() + stretch * COMPILING_SECONDS, stretch * seconds
            try:
                for item, process in processes.items():
                    outcome = finish(process, out / f"{item}.compiled", *limits)
                    report(item, outcome, out, results, options.toy)
            finally:
                for process in processes.values():
                    kill(process)
    print(f"It took {time.monotonic() - begun:.0f} s. The logs and results.json are in {out}.")
    return int(any(results[f"{item}/outcome"] != "done" for item in options.items))


if __name__ == "__main__":
    sys.exit(main())
