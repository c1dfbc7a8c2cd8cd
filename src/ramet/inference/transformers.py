"""Stock `generate` for the models that the fast path cannot serve, steered by our own sampler."""

import copy
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from transformers import Cache, GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from ramet.inference.base import Detokenize, Limits, Sample, SamplingParams, StopTexts
from ramet.inference.sampler import read_sampled, sample
from ramet.models.attention import pictures_in_rows, set_attention
from ramet.models.layers import compile_layers
from ramet.models.policy import Policy
from ramet.models.vision import Vision
from ramet.types import Completion, Tokens


class TransformersEngine:
    """A `Generator` for any causal model. A step runs one batch of requests to its end."""

    name = "transformers"

    def __init__(self, policy: Policy, limits: Limits, detokenize: Detokenize) -> None:
        self.policy, self._limits = policy, limits
        self.generated = 0
        self._model = stock_copy(policy)
        self._pads = ignores_left_padding(self._model)
        self._state_bytes, self._token_bytes = cache_bytes(self._model)
        self._stops = StopTexts(detokenize)
        self._waiting: deque[Sample] = deque()

    def add_request(self, id: int, prompt: Tokens, params: SamplingParams) -> None:
        self._waiting.append(Sample(id, prompt, params))

    @torch.inference_mode()
    def step(self) -> dict[int, Completion]:
        if not self._waiting:
            return {}
        batch = self._take_batch()
        generate_stock(
            self._model,
            [request.prompt[:-1] + request.suffix() for request in batch],
            batch[0].params.max_tokens - len(batch[0].tokens),
            lambda logits: self._extend(batch, logits),
            lambda: all(request.finished for request in batch),
            self.policy.vision,
        )
        return {request.id: request.completion() for request in batch}

    def abort_requests(self) -> dict[int, Completion]:
        aborted, self._waiting = self._waiting, deque()
        return {request.id: request.completion() for request in aborted}

    def update_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        self.policy.update(weights)
        self.policy.forget_stale_features()

    def sleep(self) -> None:
        """`generate` keeps nothing between calls."""

    def _take_batch(self) -> list[Sample]:
        """The oldest request, and those that can run with it, as far as the cache allows."""
        room_bytes = self._limits.cache_bytes_on(self.policy.device)
        key = self._batch_key(self._waiting[0])
        batch: list[Sample] = []
        others: deque[Sample] = deque()
        longest = 0
        for request in self._waiting:
            params = request.params
            widened = max(longest, len(request.prompt) + len(params.history) + params.max_tokens)
            row_bytes = self._state_bytes + widened * self._token_bytes
            fits = len(batch) < min(self._limits.max_rows, room_bytes // row_bytes)
            if not batch or (fits and self._batch_key(request) == key):
                batch.append(request)
                longest = widened
            else:
                others.append(request)
        self._waiting = others
        return batch

    def _batch_key(self, request: Sample) -> tuple[Any, ...]:
        length = None if self._pads else len(request.prompt) + len(request.suffix())
        return request.params.distribution, request.params.max_tokens - len(request.tokens), length

    def _extend(self, batch: Sequence[Sample], logits: Tensor) -> list[int]:
        # `generate` may run a step past the one on which it was told to stop.
        if live := [i for i, request in enumerate(batch) if not request.finished]:
            uniforms = torch.tensor([[batch[i].next_uniform()] for i in live], device=logits.device)
            choices = read_sampled(sample(logits[live], uniforms, batch[0].params.distribution))
            for i, [token], [logprob], entropy in zip(live, *choices, strict=True):
                batch[i].append(token, logprob, entropy, self._stops)
            self.generated += len(live)
        return [request.tokens[-1] for request in batch]


def stock_copy(policy: Policy) -> Any:
    """The policy's model as transformers runs it, on the same weights."""
    model = copy.deepcopy(policy.model, {id(weight): weight for weight in policy.parameters()})
    if policy.fast:
        compile_layers(model, False)
        # Torch's fused attention has neither soft-capping nor sinks.
        plain = all(shape.plain for shape in policy.attention)
        set_attention(model, "sdpa" if plain and model._supports_sdpa else "eager")
    # A repetition penalty or end token saved with the model would act before the caller does.
    blank: Any = GenerationConfig
    model.generation_config = blank()
    return model


def generate_stock(
    model: Any,
    prompts: Sequence[Tokens],
    max_tokens: int,
    choose: Callable[[Tensor], list[int]],
    finished: Callable[[], bool],
    vision: Vision | None = None,
) -> None:
    """Continues the prompts with the tokens that `choose` picks from their logits."""

    def force(_: Tensor, logits: Tensor) -> Tensor:
        chosen = torch.tensor(choose(logits), device=logits.device)
        return torch.full_like(logits, -torch.inf).scatter_(1, chosen[:, None], 0.0)

    def stop(token_ids: Tensor, *_: Any, **__: Any) -> Tensor:
        return torch.full((len(prompts),), finished(), device=token_ids.device)

    width = max(map(len, prompts))
    rows = [(max(prompt[0], 0),) * (width - len(prompt)) + prompt for prompt in prompts]
    filled = [[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts]
    token_ids, mask = (torch.tensor(table, device=model.device) for table in (rows, filled))
    inputs = {"input_ids": token_ids, "attention_mask": mask}
    with ExitStack() as stack:
        if vision and (pictures := pictures_in_rows(rows)):
            positions = (mask.cumsum(1) - 1).clamp(min=0)
            inputs |= stack.enter_context(vision.showing(model, pictures, token_ids, positions))
        model.generate(
            **inputs,
            max_new_tokens=max_tokens,
            do_sample=False,
            logits_processor=LogitsProcessorList([force]),
            stopping_criteria=StoppingCriteriaList([stop]),
        )


@torch.inference_mode()
def cache_bytes(model: Any) -> tuple[int, int]:
    """What a row takes in the model's own cache, as measured: in any case, and for each token."""

    def after(num_tokens: int) -> int:
        token_ids = torch.zeros(1, num_tokens, dtype=torch.long, device=model.device)
        output = model(input_ids=token_ids, use_cache=True)
        caches = [value for value in output.values() if isinstance(value, Cache)]
        layers = [layer for cache in caches for layer in getattr(cache, "layers", ())]
        held = tree_leaves([vars(layer) for layer in layers])
        return sum(tensor.nbytes for tensor in held if isinstance(tensor, Tensor))

    first, second = after(1), after(2)
    if not first:  # Its cache is of a kind of its own. Take keys and values of its full width.
        num_layers = model.config.get_text_config().num_hidden_layers
        return 0, 2 * num_layers * model.get_input_embeddings().weight[0].nbytes
    return 2 * first - second, second - first


@torch.inference_mode()
def ignores_left_padding(model: Any) -> bool:
    """Whether a padded prompt gets the same logits. Some recurrent layers read the padding."""

    def logits_of_first(prompts: Sequence[Tokens]) -> Tensor:
        seen = []

        def record(logits: Tensor) -> list[int]:
            seen.append(logits[0])
            return [5] * len(prompts)

        generate_stock(model, prompts, 3, record, lambda: False)
        return torch.stack(seen)

    alone, padded = logits_of_first([(7, 8)]), logits_of_first([(7, 8), tuple(range(9, 21))])
    tolerance = 1e-4 if model.dtype == torch.float32 else 2e-2
    return bool((padded - alone).norm() <= tolerance * alone.norm())
