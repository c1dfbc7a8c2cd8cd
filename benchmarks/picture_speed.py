"""Times a GRPO step on pictures, of ramet and then of TRL's GRPOTrainer, on the CPU.

Every step has new pictures, so no features are left from an earlier one. docs/benchmarks.md gives
the method.
"""

import argparse
import json
import tempfile
from pathlib import Path

from step_speed import UNTIMED_STEPS, Workload, measure_ramet, measure_trl, report, report_against

from ramet.config.task import TaskConfig
from ramet.tasks.shapes import Shapes

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
PROCESSOR_ARGS = {"do_image_splitting": False, "size": {"longest_edge": 512}}
QUESTIONS = {"count": "{} Answer with a number.", "describe": "Describe the picture. {}"}
WORKLOADS = {
    "count": Workload(2, 8, 8, "custom", "rows.jsonl"),
    "describe": Workload(2, 8, 64, "custom", "rows.jsonl"),
}


def write_rows(folder: Path, count: int, wording: str) -> list[dict]:
    rows = []
    for number, row in enumerate(Shapes(TaskConfig(options={"count": count})).problems()):
        row["image"].open().save(path := folder / f"{number}.png")
        rows.append({"question": wording.format(row["question"]), "image": str(path)})
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trl-python", required=True, help="an environment with torchvision too")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--steps", type=int, default=2, metavar="TIMED")
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32")
    parser.add_argument("--tower", choices=["frozen", "trained"], default="frozen")
    options = parser.parse_args()
    steps = UNTIMED_STEPS + options.steps
    flags = [f"--model={MODEL}", f"--precision={options.precision}", "--task.holdout=0"]
    flags += [f"--vision.tower={options.tower}", "--rollout.compile=false"]
    flags += [f"--vision.processor_args.{k}={json.dumps(v)}" for k, v in PROCESSOR_ARGS.items()]
    for name in options.workloads:
        with tempfile.TemporaryDirectory() as scratch:
            folder, workload = Path(scratch), WORKLOADS[name]
            rows = write_rows(folder, steps * workload.prompts, QUESTIONS[name])
            print(f"\n{name}, in {options.precision}, with a {options.tower} tower")
            ours = measure_ramet(folder, workload, steps, folder, *flags)
            report("ramet", ours)
            job = {
                "model": MODEL,
                "rows": rows,
                "tower": options.tower,
                "processor": PROCESSOR_ARGS,
            }
            theirs = measure_trl(
                options.trl_python, workload, steps, folder, options.precision, **job
            )
            report("TRL", theirs)
            report_against(ours, theirs)


if __name__ == "__main__":
    main()
