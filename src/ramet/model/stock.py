"""Stock `generate` for the models that the fast path cannot serve, steered by our own sampler."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from ramet.model.policy import Policy
from ramet.records import Tokens


def generate_stock(
    policy: Policy,
    prompt: Tokens,
    rows: int,
    max_tokens: int,
    choose: Callable[[Tensor], list[int]],
    finished: Callable[[], bool],
) -> None:
    """Continues `rows` copies of a prompt with the tokens that `choose` picks from their logits."""

    def force(_: Tensor, logits: Tensor) -> Tensor:
        chosen = torch.tensor(choose(logits), device=logits.device)
        return torch.full_like(logits, -torch.inf).scatter_(1, chosen[:, None], 0.0)

    def stop(token_ids: Tensor, *_: Any, **__: Any) -> Tensor:
        return torch.full((rows,), finished(), device=token_ids.device)

    # A repetition penalty or end token saved with the model would act before `force` does.
    blank: Any = GenerationConfig
    saved, policy.model.generation_config = policy.model.generation_config, blank()
    token_ids = torch.tensor([prompt] * rows, device=policy.device)
    try:
        policy.model.generate(
            input_ids=token_ids,
            attention_mask=torch.ones_like(token_ids),
            max_new_tokens=max_tokens,
            do_sample=False,
            logits_processor=LogitsProcessorList([force]),
            stopping_criteria=StoppingCriteriaList([stop]),
        )
    finally:
        policy.model.generation_config = saved
