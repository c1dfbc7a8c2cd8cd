"""Transformers' own `generate`, with the choice of each token left to the caller."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from ramet.model.layers import compile_layers
from ramet.model.policy import Policy
from ramet.records import Tokens


def stock_copy(policy: Policy) -> Any:
    """The policy's model as transformers runs it, on the same weights."""
    model = copy.deepcopy(policy.model, {id(weight): weight for weight in policy.parameters()})
    if policy.fast:
        compile_layers(model, False)
        # Torch's fused attention has neither soft-capping nor sinks.
        plain = all(shape.plain for shape in policy.attention)
        model.set_attn_implementation("sdpa" if plain and model._supports_sdpa else "eager")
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
) -> None:
    """Continues the prompts with the tokens that `choose` picks from their logits."""

    def force(_: Tensor, logits: Tensor) -> Tensor:
        chosen = torch.tensor(choose(logits), device=logits.device)
        return torch.full_like(logits, -torch.inf).scatter_(1, chosen[:, None], 0.0)

    def stop(token_ids: Tensor, *_: Any, **__: Any) -> Tensor:
        return torch.full((len(prompts),), finished(), device=token_ids.device)

    width = max(map(len, prompts))
    rows = [prompt[:1] * (width - len(prompt)) + prompt for prompt in prompts]
    mask = [[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts]
    model.generate(
        input_ids=torch.tensor(rows, device=model.device),
        attention_mask=torch.tensor(mask, device=model.device),
        max_new_tokens=max_tokens,
        do_sample=False,
        logits_processor=LogitsProcessorList([force]),
        stopping_criteria=StoppingCriteriaList([stop]),
    )


@torch.inference_mode()
def ignores_left_padding(model: Any) -> bool:
    """Whether a padded prompt gets its own logits. Some recurrent layers read the padding."""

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
