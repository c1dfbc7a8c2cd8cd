"""Sets what `ramet check` expects beside what a run then takes, on the benchmark's workloads."""

import argparse
import re
import subprocess
import tempfile
from pathlib import Path

from step_speed import UNTIMED_STEPS, WORKLOADS, measure_ramet, ramet_command


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gsm8k", type=Path, help="a JSON Lines file of GSM8K problems")
    parser.add_argument("--steps", type=int, choices=range(1, 21), default=2, metavar="TIMED")
    options = parser.parse_args()
    steps = UNTIMED_STEPS + options.steps
    for name, workload in WORKLOADS.items():
        with tempfile.TemporaryDirectory() as folder:
            command = ramet_command("check", options.gsm8k, workload, steps, Path(folder))
            text = subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL)
            real = measure_ramet(options.gsm8k, workload, steps, Path(folder))
        for label, unit, found in (("Time a step", "s", real.step), ("Memory", "GB", real.peak_gb)):
            expected = float(re.search(rf"^{label} +([\d.]+) {unit}", text, re.MULTILINE)[1])
            print(
                f"{name:<6} {label:<12} expected {expected:6.2f} {unit:<2}  real {found:6.2f} "
                f"{unit:<2}  {expected / found - 1:+.0%}",
                flush=True,
            )


if __name__ == "__main__":
    main()
