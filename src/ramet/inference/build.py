"""Makes the fastest engine that gives the learner's log-probabilities on this machine."""

import logging
from contextlib import AbstractContextManager, closing

import torch
from torch import Tensor

from ramet.errors import UsageError, first_line
from ramet.inference.base import (
    Detokenize,
    Distribution,
    ExternalModel,
    Generator,
    Limits,
    SamplingParams,
)
from ramet.inference.engine import Engine
from ramet.inference.model_runner import Capture, CudaGraphs, Work
from ramet.inference.transformers import TransformersEngine
from ramet.inference.vllm import ColocatedVllmEngine, VllmEngine, import_vllm
from ramet.models.policy import Policy
from ramet.models.processor import Processor
from ramet.models.verify import random_tokens
from ramet.types import Completion, Example

log = logging.getLogger(__name__)

NO_FP8 = "rollout.kv_cache_dtype is fp8, but {}. Set it to auto."
FP32_GAP, STOCK_FP32_GAP, HALF_GAP = 1e-3, 0.02, 0.2
"""The mean gaps in a log-probability that count as rounding. A stock model may call a library's
kernels, which round to tf32."""

Probe = list[tuple[Example, tuple[float, ...]]]


def engine_name(policy: Policy, setting: str) -> str:
    """What the setting `rollout.engine` comes to for this policy."""
    if setting == "native" and not policy.fast:
        raise UsageError("rollout.engine is native, which cannot serve this model. Set it to auto.")
    if setting != "auto":
        return setting
    return "native" if policy.fast else "transformers"


def build_engine(
    policy: Policy,
    limits: Limits,
    detokenize: Detokenize,
    setting: str = "auto",
    *,
    compiles: bool = False,
) -> Generator:
    """An engine that runs the policy itself. An external one is opened by `open_external`.

    Each way to run is tried on a few requests, and is given up with a warning if it fails.
    """
    name = engine_name(policy, setting)
    if limits.fp8_cache and name == "transformers":
        raise UsageError(NO_FP8.format("generate of transformers has no such cache"))
    if limits.fp8_cache and policy.dtype == torch.float32:
        # In fp32 the learner has no importance weights to make up for the rounding.
        raise UsageError(NO_FP8.format("that needs a precision of bf16 or fp16"))
    if name == "transformers":
        return _stock_engine(policy, limits, detokenize)
    engine = Engine(policy, limits, detokenize)
    if reason := _failure(engine):
        if limits.fp8_cache:
            raise UsageError(NO_FP8.format(f"the engine fails with it here ({reason})"))
        if setting == "native":
            raise UsageError(f"The native engine fails ({reason}). Set rollout.engine to auto.")
        log.warning("The native engine fails (%s). Falling back to stock generation.", reason)
        return _stock_engine(policy, limits, detokenize)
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
    return engine


def check_external(model: ExternalModel, num_heads: int) -> None:
    """Refuses, before any weight is loaded, what the external engine could not run."""
    import_vllm(model.device)
    if num_heads % model.tensor_parallel:
        raise UsageError(
            f"rollout.tensor_parallel is {model.tensor_parallel}, and must divide the model's "
            f"{num_heads} attention heads."
        )


def open_external(
    policy: Policy | None, model: ExternalModel, limits: Limits, detokenize: Detokenize
) -> AbstractContextManager[Generator]:
    """The external engine, beside this policy or, without one, on GPUs of its own."""
    log.info("Starting vLLM.")
    if policy is None:
        return closing(VllmEngine(model, limits, detokenize))
    return closing(ColocatedVllmEngine(policy, model, limits, detokenize))


def sample_probe(
    engine: Generator, vocabulary: int, temperature: float = 1.0, processor: Processor | None = None
) -> Probe:
    """A few short samples, through forks and retirements, with their log-probabilities.

    With a processor, some of them are of a picture.
    """
    tokens = random_tokens(vocabulary, 40)
    prompts = [tokens[:19]] * 3 + [tokens[19:]] * 2
    prompts += [processor.trial_prompt(1)[0]] * 2 if processor else []
    for i, prompt in enumerate(prompts):
        engine.add_request(i, prompt, SamplingParams(3 + i % 2, (i,), Distribution(temperature)))
    done: dict[int, Completion] = {}
    while len(done) < len(prompts):
        done |= engine.step()
    return [(Example(prompts[i], done[i].token_ids), done[i].logprobs) for i in sorted(done)]


def probe_mismatch(
    probe: Probe, expected: Tensor, dtype: torch.dtype, fp32_gap: float = FP32_GAP
) -> str | None:
    """What is wrong, if more than rounding parts a probe from the learner's padded rows."""
    pairs = zip(probe, expected, strict=True)
    gaps = [torch.tensor(sampled) - scored[: len(sampled)].cpu() for (_, sampled), scored in pairs]
    gap = float(torch.cat(gaps).abs().mean())
    if gap <= (fp32_gap if dtype == torch.float32 else HALF_GAP):
        return None
    return f"its log-probabilities differ from the learner's by {gap:.2g} a token"


def _stock_engine(policy: Policy, limits: Limits, detokenize: Detokenize) -> TransformersEngine:
    engine = TransformersEngine(policy, limits, detokenize)
    if mismatch := _mismatch(engine, STOCK_FP32_GAP):
        raise UsageError(
            f"generate of transformers cannot serve this model: {mismatch}. Upgrade transformers, "
            "or set rollout.engine to vllm."
        )
    return engine


def _mismatch(engine: Engine | TransformersEngine, fp32_gap: float) -> str | None:
    """Compares a probe with the policy's pass over it."""
    policy = engine.policy
    probe = sample_probe(engine, policy.vocabulary)
    with torch.no_grad():
        [pack] = policy.packs([example for example, _ in probe], 1000)
        expected = pack.padded(policy(pack).logprobs[:, 0])
    return probe_mismatch([probe[i] for i in pack.members], expected, policy.dtype, fp32_gap)


def _failure(engine: Engine) -> str | None:
    """The probe's are also the first sizes that the compiler sees, as in `enable_compiling`."""
    try:
        return _mismatch(engine, FP32_GAP)
    except UsageError:
        raise
    except Exception as error:  # An architecture, the compiler or a capture can fail in any way.
        return first_line(error)
    finally:
        engine.abort()


def _checked_graphs() -> Capture:
    """Captures CUDA graphs, but first fails on a wait for the device, which harms a capture."""
    graphs = CudaGraphs()

    def capture(work: Work) -> Work:
        torch.cuda.set_sync_debug_mode("error")
        try:
            work()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        return graphs(work)

    return capture
