"""vLLM as a `Generator`: token ids go in and come out, and its weights come from the learner."""

import math
import os
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import lru_cache, partial
from itertools import groupby
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from pydantic import ValidationError
from torch import Tensor, distributed

from ramet.distributed.group import on_loopback
from ramet.errors import DivergedError, EngineError, UsageError, first_line
from ramet.inference.base import (
    Detokenize,
    ExternalModel,
    Limits,
    Sample,
    SamplingParams,
    StopTexts,
)
from ramet.inference.sampler import NOT_FINITE
from ramet.models.loading import checkpoint_weights, read_architecture, read_size
from ramet.models.policy import Policy
from ramet.pictures import Picture, find_pictures
from ramet.types import Completion, Tokens

OLDEST = (0, 32)
DEDICATED_SHARE = 0.85
"""The share of a GPU that vLLM takes if it has the GPU to itself."""
DEFAULTS = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",  # An engine never spans machines.
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",  # The learner shares the cores.
    "VLLM_LOGGING_LEVEL": "ERROR",
    "VLLM_LOGGING_STREAM": "ext://sys.stderr",
}
"""Variables of vLLM's, for which the user's own values are kept."""
COPIED_DIRECTLY = {"gpt_oss": (".experts.", ".sinks")}
"""By the type of model, parts of the names of weights that vLLM copies without a loader."""


def import_vllm(device: torch.device) -> Any:
    """The package, or one message that says why the installed one cannot be used."""
    for name, value in DEFAULTS.items():
        os.environ.setdefault(name, value)
    # Its scheduler then runs in this process, where tensors reach it without being copied.
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    fix = "Install a build of vLLM 0.32 or later for this device and this torch, or set "
    fix += "rollout.engine to auto."
    try:
        import vllm

        if vllm.__version_tuple__[:2] < OLDEST:
            raise EngineError(f"vLLM {vllm.__version__} is too old", fix)
        from vllm.platforms import current_platform

        if current_platform.device_type != device.type:
            built = current_platform.device_type or "no device here"
            raise EngineError(f"This run is on {device.type}, and vLLM is for {built}", fix)
        _ = vllm.LLM  # Only this loads its compiled code.
    except UsageError:
        raise
    except Exception as error:  # A build for another torch can fail in any way.
        raise EngineError(f"vLLM cannot be imported ({first_line(error)})", fix) from error
    return vllm


class VllmEngine:
    """A `Generator` with a GPU of its own. `update_weights` takes every weight of the model.

    It starts with random weights, so one that is never sent shows at once in its log-probabilities.
    """

    name = "vllm"

    def __init__(
        self, model: ExternalModel, limits: Limits, detokenize: Detokenize, **options: Any
    ) -> None:
        self._vllm = import_vllm(model.device)
        self._stops = StopTexts(detokenize)
        self.generated = 0
        self._waiting: deque[Sample] = deque()
        self._running: dict[str, Sample] = {}
        self._temperature = 1.0
        # With a size for the cache, vLLM only checks that this share of the device is free.
        share = DEDICATED_SHARE if limits.cache_bytes is None else 0.01
        if model.device.type == "cpu":  # There vLLM fails on a seeded request that it has split.
            options["enable_chunked_prefill"] = False
            # Its rotary kernel misreads queries that are split by head, as LFM2's are.
            options["compilation_config"] = {"custom_ops": ["-rotary_embedding"]}
            if read_size(model.name, trusted=model.trusted).state_elements:
                options["enable_prefix_caching"] = False  # A hybrid's needs requests to be split.
        self._processor = model.processor
        self._processed = lru_cache(maxsize=16)(self._process)
        if model.processor:
            options |= {"limit_mm_per_prompt": {"video": 0, "audio": 0}, "mm_processor_cache_gb": 0}
            # Its own normalising reads buffers, which no weight that it is sent would fill.
            options["mm_device_do_normalize"] = False
            options["mm_processor_kwargs"] = model.processor.arguments
        else:
            options |= {"skip_tokenizer_init": True, "language_model_only": True}
        architecture = read_architecture(
            model.name, trusted=model.trusted, whole=bool(model.processor)
        )
        # It is sent the learner's form: not quantised, and with a tower only if that has one.
        if architecture.quantization or architecture.has_other_media:
            self._config_folder = TemporaryDirectory()
            architecture.save_config(self._config_folder.name)
            options["hf_config_path"] = self._config_folder.name
        # Only an engine that joins the learner's ranks can have peers on other machines.
        network = nullcontext() if distributed.is_initialized() else on_loopback()
        with explaining_failure(model.name), network, _undoing_global_changes():
            self._llm = self._vllm.LLM(
                model.name,
                trust_remote_code=model.trusted,
                dtype=model.dtype,
                tensor_parallel_size=model.tensor_parallel,
                enforce_eager=not model.compiles,
                load_format="dummy",
                generation_config="vllm",  # The model's saved sampling settings do not apply.
                logprobs_mode="raw_logprobs",
                max_model_len=-1,  # As long as the model and the cache allow.
                max_num_seqs=limits.max_rows,
                kv_cache_memory_bytes=limits.cache_bytes,
                kv_cache_dtype="fp8" if limits.fp8_cache else "auto",
                gpu_memory_utilization=share,
                **options,
            )
        self._engine = self._llm.llm_engine

    def add_request(self, id: int, prompt: Tokens, params: SamplingParams) -> None:
        longest = self._engine.model_config.max_model_len
        if (num_tokens := len(prompt) + len(params.history) + params.max_tokens) > longest:
            raise UsageError(
                f"A prompt and its response take up to {num_tokens} tokens, "
                f"and vLLM has room for {longest}. Raise rollout.cache_gb, or lower max_tokens."
            )
        self._waiting.append(Sample(id, prompt, params))

    def step(self) -> dict[int, Completion]:
        self._admit()
        finished = {}
        for output in self._engine.step() if self._running else ():
            sample, new = self._running.get(output.request_id), output.outputs[0]
            if sample is None:  # It has ended at a stop text, and vLLM had run ahead.
                continue
            for token, logprobs in zip(new.token_ids, new.logprobs, strict=True):
                logprob = logprobs[token].logprob
                if not math.isfinite(logprob):
                    raise DivergedError(NOT_FINITE)
                sample.append(token, logprob, -logprob, self._stops)
                self.generated += 1
                if sample.finished:
                    break
            if sample.finished:
                finished[sample.id] = self._running.pop(output.request_id).completion()
                self._engine.abort_request([output.request_id])
            elif output.finished:
                raise RuntimeError(f"vLLM ended a request early: {new.finish_reason}")
        return finished

    def abort_requests(self) -> dict[int, Completion]:
        self._preempt_all()
        written = {sample.id: sample.completion() for sample in self._waiting}
        self._waiting.clear()
        return written

    def update_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        """With tensor parallelism, `weights` is sent to each of vLLM's processes and read there."""
        self._preempt_all()
        self._llm.collective_rpc(_reload, args=(weights,))
        self._llm.apply_model(_repack)
        self._llm.reset_prefix_cache()
        if self._processor:
            self._engine.reset_encoder_cache()

    def sleep(self) -> None:
        """Nothing else needs its GPU."""

    def close(self) -> None:
        """Frees all that vLLM holds, so that this process can start another."""
        from vllm.distributed.parallel_state import cleanup_dist_env_and_memory

        self._engine.engine_core.shutdown()
        del self._llm, self._engine
        cleanup_dist_env_and_memory()  # This ends torch's default process group too.

    def _admit(self) -> None:
        """Only requests of one temperature run together, since it is applied inside the model."""
        if self._waiting and not self._running:
            temperature = _logit_temperature(self._waiting[0])
            if temperature != self._temperature:
                self._llm.apply_model(partial(_temper_logits, temperature))
                self._temperature = temperature
        while self._waiting and _logit_temperature(self._waiting[0]) == self._temperature:
            sample = self._waiting.popleft()
            prompt = self._input(sample.prompt[:-1] + sample.suffix())
            self._engine.add_request(str(sample.id), prompt, self._translate(sample))
            self._running[str(sample.id)] = sample

    def _input(self, tokens: Tokens) -> Any:
        """Pictures are processed one by one, so that vLLM takes the very tokens of the prompt."""
        from vllm.inputs import mm_input, tokens_input
        from vllm.multimodal.inputs import MultiModalKwargsItems

        if self._processor is None or not (found := find_pictures(tokens)):
            return tokens_input([*tokens])
        feature_token, items, ranges = self._processor.feature_token, [], []
        for token, places in found:
            alone = self._processed(token.picture)
            own, [placed] = alone["prompt_token_ids"], alone["mm_placeholders"]["image"]
            if own.count(feature_token) != token.num_tokens:
                raise EngineError(
                    "vLLM makes other tokens of a picture than the model's processor does",
                    "Choose another rollout.engine.",
                )
            ranges.append(
                replace(placed, offset=placed.offset + places[0] - own.index(feature_token))
            )
            items += alone["mm_kwargs"]["image"]
        return mm_input(
            [feature_token if token < 0 else token for token in tokens],
            MultiModalKwargsItems({"image": items}),
            {"image": [token.picture.digest for token, _ in found]},
            {"image": ranges},
        )

    def _process(self, picture: Picture) -> Any:
        assert self._processor is not None
        prompt = {
            "prompt": self._processor.image_token,
            "multi_modal_data": {"image": picture.open()},
        }
        return self._engine.renderer.render_cmpl([prompt])[0]

    def _translate(self, sample: Sample) -> Any:
        from vllm.sampling_params import RequestOutputKind

        params, distribution = sample.params, sample.params.distribution
        return self._vllm.SamplingParams(
            max_tokens=params.max_tokens - len(sample.tokens),
            temperature=1.0 if distribution.temperature else 0.0,
            top_p=distribution.top_p,
            top_k=distribution.top_k,
            min_p=distribution.min_p,
            seed=int(np.random.default_rng([*params.seed, len(sample.tokens)]).integers(2**62)),
            stop_token_ids=sorted(params.stop_token_ids),
            ignore_eos=True,
            detokenize=False,
            logprobs=0,
            # Stop texts are found here, and an aborted request hands back what it has written.
            output_kind=RequestOutputKind.DELTA,
        )

    def _preempt_all(self) -> None:
        """Running requests start again from the tokens that have arrived."""
        self._engine.abort_request(list(self._running))
        self._waiting.extendleft(reversed(self._running.values()))
        self._running.clear()


class ColocatedVllmEngine(VllmEngine):
    """A `Generator` that shares the policy's GPU, and gives up all its memory while it sleeps.

    vLLM discards its weights in its sleep, so they are sent from the policy whenever it wakes.
    """

    def __init__(
        self, policy: Policy, model: ExternalModel, limits: Limits, detokenize: Detokenize
    ) -> None:
        self.policy = policy
        self._dtype = model.dtype
        self._sleeps = model.device.type == "cuda"
        options: dict[str, Any] = {"enable_sleep_mode": self._sleeps}
        if model.device.index and not distributed.is_initialized():
            raise EngineError(
                f"vLLM cannot be put on {model.device}",
                "Set device to cuda, and choose the GPU with CUDA_VISIBLE_DEVICES.",
            )
        if distributed.is_initialized():
            # vLLM then joins the learner's process group, and takes the GPU that it is told to.
            options["distributed_executor_backend"] = "external_launcher"
            os.environ["RANK"] = str(distributed.get_rank())
            os.environ["LOCAL_RANK"] = str(model.device.index or 0)
        super().__init__(model, limits, detokenize, **options)
        self._asleep = False
        self.sleep()

    def step(self) -> dict[int, Completion]:
        if self._asleep and self._waiting:
            self.update_weights(())
        return super().step()

    def update_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        """If the policy is sharded, all the ranks must call this together."""
        self.policy.update(weights)
        wakes = self._asleep and self._sleeps
        if wakes:
            torch.cuda.empty_cache()
            self._llm.wake_up(["weights"])
        super().update_weights(checkpoint_weights(self.policy, self._dtype))
        if wakes:
            torch.cuda.empty_cache()
            self._llm.wake_up(["kv_cache"])
        self._asleep = False

    def sleep(self) -> None:
        self._preempt_all()
        if self._sleeps and not self._asleep:
            self._llm.sleep(level=2)
        self._asleep = True

    def close(self) -> None:
        if distributed.is_initialized():  # Or a failure has aborted vLLM's groups with the rest.
            super().close()


def _logit_temperature(sample: Sample) -> float:
    return sample.params.distribution.temperature or 1.0


def _temper_logits(temperature: float, model: Any) -> None:
    """Has the model divide its logits by the temperature, and vLLM then samples at 1.

    vLLM's log-probabilities are from before the temperature, or from after top-p as well. This
    makes the former those of the learner: after the temperature, and before top-p and top-k.
    """

    def compute_logits(*arguments: Any, **keywords: Any) -> Tensor | None:
        logits = type(model).compute_logits(model, *arguments, **keywords)
        return None if logits is None else logits.float() / temperature

    model.compute_logits = compute_logits


def _reload(worker: Any, weights: Iterable[tuple[str, Tensor]]) -> None:
    """vLLM's reloading sees only what goes through a weight's loader, and some weights do not."""
    direct = COPIED_DIRECTLY.get(worker.model_config.hf_text_config.model_type, ())
    for is_direct, run in groupby(weights, lambda pair: any(part in pair[0] for part in direct)):
        if is_direct:
            with torch.no_grad():
                worker.get_model().load_weights(run)
        else:
            worker.reload_weights(weights_iterator=run)


def _repack(model: Any) -> None:
    """On a CPU, vLLM's reloading misses its copies of a tied head, experts and convolutions."""
    from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

    for layer in model.modules():
        if isinstance(layer, VocabParallelEmbedding) and hasattr(layer, "cpu_linear"):
            layer.quant_method.process_weights_after_loading(layer)
        if hasattr(layer, "w13_weight") and layer.w13_weight.is_cpu:
            layer.quant_method.moe_kernel.fused_experts.process_weights_after_loading(layer)
        if hasattr(layer, "conv_weights") and hasattr(layer.conv1d, "_cpu_unpacked_conv_weight"):
            layer.conv_weights = layer.conv1d._cpu_unpacked_conv_weight


@contextmanager
def explaining_failure(model: str) -> Iterator[None]:
    """For its start, and for its first weights and tokens."""
    try:
        yield
    except UsageError:
        raise
    except Exception as error:  # An architecture, a kernel or the memory can fail in any way.
        reason = first_line(error)
        if isinstance(error, ValidationError):  # Its first line only counts the errors.
            reason = error.errors()[0]["msg"].partition("\n")[0]
        raise EngineError(
            f"vLLM cannot run {model} ({reason})",
            "Choose another rollout.engine, or set VLLM_LOGGING_LEVEL=INFO to see more.",
        ) from error


@contextmanager
def _undoing_global_changes() -> Iterator[None]:
    """vLLM sets variables for its own workers, and on a CPU disables `torch.set_num_threads`.

    If it fails to start, it also leaves its process groups behind.
    """
    from vllm.distributed.parallel_state import cleanup_dist_env_and_memory

    has_ranks = distributed.is_initialized()
    environment = dict(os.environ)
    set_threads = torch.set_num_threads
    threads = torch.get_num_threads()
    try:
        yield
    except Exception:
        if not has_ranks:
            cleanup_dist_env_and_memory()
        raise
    finally:
        for name in ("LD_PRELOAD", "LOCAL_WORLD_SIZE", "OMP_NUM_THREADS"):
            os.environ.pop(name, None)
            os.environ.update({name: environment[name]} if name in environment else {})
        torch.set_num_threads = set_threads
        torch.set_num_threads(threads)
