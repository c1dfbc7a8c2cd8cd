"""ramet's side of step_speed.py: the command, with a count of the work in each phase of a step.

python phases.py FILE ARGUMENT ... runs `ramet ARGUMENT ...`. With only a precision, fp32 or bf16,
it prints what this processor can do.
"""

import json
import sys
import time
import timeit
from collections import Counter
from pathlib import Path

import torch

from ramet.cli.main import main
from ramet.inference.model_runner import ModelRunner, PrefillBackend
from ramet.kernels.cpu import matmul
from ramet.learner.learner import Learner
from ramet.models.policy import Policy
from ramet.rollout.buffer import RolloutBuffer


def processor(dtype: torch.dtype) -> dict[str, float]:
    """The best of a few large matmuls, by either library, and of a few passes over 512 MB."""
    square, long = torch.randn(2048, 2048).to(dtype), torch.randn(2**27)

    def best(work) -> float:
        return min(timeit.repeat(work, number=1, repeat=8))

    libraries = [False, *[True] * torch.backends.mkldnn.is_available()]
    seconds = min(best(lambda o=o: matmul(square, square, None, onednn=o)) for o in libraries)
    return {"flops": 2 * len(square) ** 3 / seconds, "bytes": long.nbytes / best(long.sum)}


def counted(file: Path, arguments: list[str]) -> int:
    """Counts the matmuls with weights alone. Attention and all else is thereby overhead."""
    steps = [{"prefill": Counter(), "decode": [], "update": 0}]
    hidden, prefill, decode, step = (
        Policy.hidden,
        ModelRunner.prefill,
        ModelRunner.step,
        Learner.step,
    )
    sizes, starts, next_batch = {}, [], RolloutBuffer.next_batch

    def count_hidden(policy, inputs):
        if not sizes:  # The first call is the probe's, on the model as it was loaded.
            sizes["body"] = sum(p.numel() for n, p in policy.named_parameters() if ".layers." in n)
            sizes["all"] = sizes["body"] + policy.model.get_output_embeddings().weight.numel()
        work = sizes["body"] * inputs.token_ids.numel()
        if torch.is_grad_enabled():
            steps[-1]["update"] += 6 * work
        elif isinstance(inputs.backend, PrefillBackend):
            steps[-1]["prefill"]["flops"] += 2 * work
        return hidden(policy, inputs)

    def time_prefill(runner, prefills):
        start = time.perf_counter()
        prefill(runner, prefills)
        steps[-1]["prefill"]["seconds"] += time.perf_counter() - start

    def count_decode(runner, rows):
        weights = sizes["all"]
        steps[-1]["decode"].append((2 * weights * len(rows), weights * runner.dtype.itemsize))
        return decode(runner, rows)

    def note_start(buffer, number):
        if number == 1:  # What came before was the probes' work.
            steps[0] = {"prefill": Counter(), "decode": [], "update": 0}
        starts.append(time.time())
        return next_batch(buffer, number)

    def end_step(learner, number, groups):
        update = step(learner, number, groups)
        prefixes = {
            (g.prompt.token_ids, r.completion.token_ids[:end])
            for g in groups
            for r in g.rollouts
            for end in range(len(r.completion.token_ids))
        }
        head = learner.policy.model.get_output_embeddings().weight.numel()
        steps[-1]["update"] += 6 * head * len(prefixes)
        steps.append({"prefill": Counter(), "decode": [], "update": 0})
        return update

    Policy.hidden, Learner.step = count_hidden, end_step
    ModelRunner.prefill, ModelRunner.step = time_prefill, count_decode
    RolloutBuffer.next_batch = note_start
    code = main(arguments)
    file.write_text(json.dumps({"steps": steps[:-1], "first_step": starts[0]}))
    return code


if __name__ == "__main__":
    if len(sys.argv) > 2:
        sys.exit(counted(Path(sys.argv[1]), sys.argv[2:]))
    print(json.dumps(processor(torch.bfloat16 if sys.argv[1:] == ["bf16"] else torch.float32)))
