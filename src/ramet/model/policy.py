"""A Hugging Face causal model, as the engine and the learner use it."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ramet.model.head import LogitTransform, target_logprobs, tempered_logprobs
from ramet.model.packing import Inputs, Pack, padded_packs, shared_packs
from ramet.records import Example


class Policy(nn.Module):
    """Starts on the stock path, which is right for any model; `probe` turns on what it can."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        # Dropout stays off in training too: with it, the learner would not score the policy that
        # sampled, and the first probability ratio would not be 1.
        self.model = model.eval()
        self.transform = LogitTransform.of(model.config.get_text_config())
        self.separate_head = False
        """Whether the head can be applied apart from the backbone."""
        self.fast = False
        """Whether attention goes through our layouts."""
        self.cached_per_token = 0
        """On the fast path, how many numbers a token's keys and values take in all the layers."""

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def dtype(self) -> torch.dtype:
        return next(self.parameters()).dtype

    def packs(self, examples: Sequence[Example], budget: int) -> Iterator[Pack]:
        return (shared_packs if self.fast else padded_packs)(examples, budget, self.device)

    def forward(self, pack: Pack, temperature: float) -> Tensor:
        """The log-probability of each of the pack's targets.

        Backbone and head both run in here, since sharded weights are whole only during `forward`.
        """
        hidden = self.hidden(pack.inputs)
        # Many targets can have one source, which goes through the head once.
        distinct, rows = torch.unique(pack.sources, return_inverse=True)
        hidden = hidden.index_select(0, distinct)
        if not self.separate_head:
            return tempered_logprobs(hidden.float(), temperature)[rows, pack.targets]
        head, transform = self.model.get_output_embeddings(), self.transform.tempered(temperature)
        return target_logprobs(head, transform, hidden, rows, pack.targets)

    def hidden(self, inputs: Inputs) -> Tensor:
        """What `logits` takes, for every input token: [tokens, size]."""
        arguments: dict[str, Any] = {"input_ids": inputs.token_ids, "use_cache": False}
        if inputs.layout is None:
            arguments["attention_mask"] = torch.ones_like(inputs.token_ids)
        else:
            arguments |= {"position_ids": inputs.positions, "ramet_layout": inputs.layout}
        if self.separate_head:
            states: Tensor = self.model.base_model(**arguments).last_hidden_state
        else:
            states = self.model(**arguments).logits
        return states.flatten(0, 1)

    def logits(self, hidden: Tensor) -> Tensor:
        """[tokens, vocabulary], in fp32."""
        if not self.separate_head:
            return hidden.float()
        return self.transform(self.model.get_output_embeddings()(hidden).float())

    def weights(self) -> dict[str, Tensor]:
        """The parameters by their Hugging Face names, tied ones once. They are not copies."""
        return {name: weight.detach() for name, weight in self.model.named_parameters()}

    def load(self, weights: dict[str, Tensor]) -> None:
        """Copies `weights` in place, unless they are this policy's own."""
        for name, own in self.weights().items():
            if own.data_ptr() != weights[name].data_ptr():
                own.copy_(weights[name])

    def frozen_copy(self, dtype: torch.dtype) -> "Policy":
        """A copy with parameters of another type. Buffers, such as rotary angles, stay exact."""
        converted = {
            id(weight): nn.Parameter(weight.detach().to(dtype, copy=True), requires_grad=False)
            for weight in self.parameters()
        }
        return copy.deepcopy(self, converted)
