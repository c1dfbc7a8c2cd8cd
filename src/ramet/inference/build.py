"""Makes the fastest engine that gives the learner's log-probabilities on this machine."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ramet.errors import UsageError, first_line
from ramet.inference.base import Detokenize, Generator, Limits, SamplingParams
from ramet.inference.engine import Engine
from ramet.inference.model_runner import Capture, CudaGraphs, Work
from ramet.inference.transformers import TransformersEngine
from ramet.models.policy import Policy
from ramet.models.verify import random_tokens
from ramet.types import Completion, Example

log = logging.getLogger(__name__)


def engine_name(policy: Policy, setting: str) -> str:
    """What the setting `rollout.engine` comes to for this policy."""
    if setting == "native" and not policy.fast:
        raise UsageError("rollout.engine is native, which cannot serve this model. Set it to auto.")
    return "native" if policy.fast and setting != "transformers" else "transformers"


def build_engine(
    policy: Policy,
    limits: Limits,
    detokenize: Detokenize,
    setting: str = "auto",
    *,
    compiles: bool = False,
) -> Generator:
    """Each way to run is tried on a few requests, and is given up with a warning if it fails."""
    if engine_name(policy, setting) == "transformers":
        return TransformersEngine(policy, limits, detokenize)
    engine = Engine(policy, limits, detokenize)
    if reason := _failure(engine):
        if setting == "native":
            raise UsageError(f"The native engine fails ({reason}). Set rollout.engine to auto.")
        log.warning("The native engine fails (%s). Falling back to stock generation.", reason)
        return TransformersEngine(policy, limits, detokenize)
    if compiles:
        engine.runner.model.set_compiled(True)
        if reason := _failure(engine):
            log.warning("Decoding cannot be compiled (%s). It runs eagerly.", reason)
            engine.runner.model.set_compiled(False)
    if compiles and policy.kernels.paged == "triton":
        engine.runner.graphs = _checked_graphs
        reason = _failure(engine)
        engine.runner.graphs = None if reason else CudaGraphs
        if reason:
            log.warning("Decoding cannot be a CUDA graph (%s), so it is slower.", reason)
    engine.generated = 0
    return engine


def _failure(engine: Engine) -> str | None:
    """Samples through forks and retirements, and compares with the policy's pass over the result.

    These are also the first sizes that the compiler sees, as in `enable_compiling`.
    """
    policy, tokens = engine.policy, random_tokens(engine.policy, 40)
    prompts = [tokens[:19]] * 3 + [tokens[19:]] * 2
    try:
        for i, prompt in enumerate(prompts):
            engine.add_request(i, prompt, SamplingParams(max_tokens=3 + i % 2, seed=(i,)))
        completions: dict[int, Completion] = {}
        while len(completions) < len(prompts):
            completions |= {finished.id: finished.completion for finished in engine.step()}
        examples = [Example(prompts[i], completions[i].token_ids) for i in range(len(prompts))]
        with torch.no_grad(), _eagerly(policy):
            [pack] = policy.packs(examples, 1000)
            wanted = policy(pack).logprobs[:, 0].cpu()
        found = torch.tensor([value for i in pack.members for value in completions[i].logprobs])
        if not (found - wanted).abs().mean() <= (1e-3 if policy.dtype == torch.float32 else 0.2):
            return "its log-probabilities are wrong"
    except UsageError:
        raise
    except Exception as error:  # An architecture, the compiler or a capture can fail in any way.
        return first_line(error)
    finally:
        engine.abort()
    return None


@contextmanager
def _eagerly(policy: Policy) -> Iterator[None]:
    was_compiled = policy.compiled
    policy.set_compiled(False)
    try:
        yield
    finally:
        policy.set_compiled(was_compiled)


def _checked_graphs() -> Capture:
    """As `CudaGraphs`, but a wait for the device is found first. In a capture it does harm."""
    graphs = CudaGraphs()

    def capture(work: Work) -> Work:
        torch.cuda.set_sync_debug_mode("error")
        try:
            work()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        return graphs(work)

    return capture
