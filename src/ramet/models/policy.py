"""A Hugging Face causal model as the engine and the learner use it, and the critic's copy."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any, Self

import torch
from torch import Tensor, nn

from ramet.distributed.fsdp import distribute_like, to_local
from ramet.kernels.compiled import compiler_settings
from ramet.models.attention import BothWays
from ramet.models.layers import compile_layers, selective_checkpointing
from ramet.models.lm_head import (
    LogitTransform,
    LogprobOptions,
    TokenScores,
    full_scores,
    sliced_scores,
)
from ramet.models.packing import Inputs, Pack, padded_packs, shared_packs
from ramet.models.recurrent import Mixers
from ramet.models.selection import AttentionShape, Kernels
from ramet.models.vision import Vision, tower_weights
from ramet.models.weights import BaseWeights
from ramet.types import Example

PLAIN = LogprobOptions()


class Policy(nn.Module):
    """A causal language model. It starts on the stock path, and `verify` turns on what it can."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        # The model's dropout stays off in training too, so the learner scores what sampled.
        self.model = model.eval()
        self.transform = LogitTransform.of(model.config.get_text_config())
        self._trained = {name for name, weight in model.named_parameters() if weight.requires_grad}
        self.separate_head = False
        """Whether the head can be applied apart from the backbone."""
        self.fast = False
        """Whether attention goes through our layouts."""
        self.attention: list[AttentionShape] = []
        """On the fast path, every call of attention in a forward pass, in order."""
        self.mixers: Mixers | None = None
        """On the fast path, a hybrid's convolutions and recurrences."""
        self.vision: Vision | None = None
        """None if it is given no pictures."""
        self.kernels = Kernels()
        self.compiled = False
        self.base: BaseWeights | None = None
        """Until `materialize`, the weights are on the meta device, and this has their values."""
        self.frozen: BaseWeights | None = None
        """Without an adapter, the exact values of what is not trained, which is a vision tower."""

    @property
    def vocabulary(self) -> int:
        return len(self.model.get_input_embeddings().weight)

    @property
    def device(self) -> torch.device:
        return self.base.device if self.base else next(self.parameters()).device

    @property
    def dtype(self) -> torch.dtype:
        return next(self.parameters()).dtype

    @property
    def both_ways(self) -> BothWays:
        return self.vision.both_ways if self.vision else "never"

    def materialize(self) -> Self:
        """Reads the weights, or this rank's shards of them, unless that has been done."""
        if self.base is not None:
            self.base.fill(self.model, self._trained)
            self.base = None
        return self

    def packs(self, examples: Sequence[Example], budget: int) -> Iterator[Pack]:
        if self.fast:
            kernel = self.kernels.packs
            return shared_packs(examples, budget, self.device, kernel, self.mixers, self.both_ways)
        return padded_packs(examples, budget, self.device)

    def set_compiled(self, enabled: bool) -> None:
        """Whether the layers and the head run under `torch.compile`. It needs the fast path."""
        self.compiled = enabled
        compile_layers(self.model, enabled)

    def forward(
        self, pack: Pack, options: LogprobOptions = PLAIN, tokens: Tensor | None = None
    ) -> TokenScores:
        """Scores the pack's targets, or in their place `tokens` of shape [targets, width].

        Backbone and head both run in here, since sharded weights are whole only during `forward`.
        """
        # Many targets can have one source, which goes through the head once.
        hidden = self.hidden(pack.inputs).index_select(0, pack.distinct_sources)
        rows = pack.source_rows
        tokens = pack.targets[:, None] if tokens is None else tokens
        if not self.separate_head:
            return full_scores(hidden.float(), rows, tokens, options)
        head = self.model.get_output_embeddings()
        return sliced_scores(
            head, self.transform, hidden, rows, tokens, options, fused=self.compiled
        )

    def hidden(self, inputs: Inputs) -> Tensor:
        """What `logits` takes, for every input token: [tokens, hidden_size]."""
        arguments: dict[str, Any] = {"input_ids": inputs.token_ids, "use_cache": False}
        if inputs.backend is None:
            arguments["attention_mask"] = torch.ones_like(inputs.token_ids)
        else:
            arguments |= {"position_ids": inputs.positions, "ramet_backend": inputs.backend}
            if inputs.mixer is not None:
                arguments["ramet_mixer"] = inputs.mixer
            elif self.mixers is not None:
                raise ValueError("without a mixer, a hybrid's sequences would run into one another")
        # A compiled layer chooses for itself what to keep for the backward pass.
        is_training = torch.is_grad_enabled()
        saving = compiler_settings() if self.compiled else selective_checkpointing(is_training)
        with ExitStack() as stack:
            if self.vision and inputs.pictures:
                call = inputs.pictures, inputs.token_ids, inputs.positions
                arguments |= stack.enter_context(self.vision.showing(self.model, *call))
            stack.enter_context(saving)
            if self.separate_head:
                states: Tensor = self.model.base_model(**arguments).last_hidden_state
            else:
                states = self.model(**arguments).logits
        if is_training and self.vision and self.vision.trains_tower:
            # Every rank must have a gradient for the tower, whether its pack has a picture or not.
            trained = [weight for weight in tower_weights(self.model) if weight.requires_grad]
            states = states + 0 * sum(weight.flatten()[0] for weight in trained)
        return states.flatten(0, 1)

    def logits(self, hidden: Tensor) -> Tensor:
        """[tokens, vocabulary], in fp32."""
        if not self.separate_head:
            return hidden.float()
        return self.transform(self.model.get_output_embeddings()(hidden).float())

    def weights(self) -> dict[str, Tensor]:
        """What training changes, by Hugging Face's names, tied ones once. They are not copies."""
        named = self.model.named_parameters()
        return {name: weight.detach() for name, weight in named if name in self._trained}

    def load(self, weights: dict[str, Tensor]) -> None:
        copy_into(self.weights(), weights)

    def update(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        """Copies these weights in, one tensor at a time."""
        targets = self.weights()
        for name, weight in weights:
            copy_into({name: targets[name]}, {name: weight})

    def forget_stale_features(self) -> None:
        """For an engine to call when it is given new weights."""
        if self.vision and self.vision.trains_tower:
            self.vision.forget()

    def frozen_copy(self, dtype: torch.dtype | None = None) -> "Policy":
        """A copy that is not trained. It shares an adapter's base, if that has the same type."""
        return self._copy(dtype, trainable=False)

    def trained_copy(self) -> "Policy":
        return self._copy(None, trainable=True)

    def _copy(self, dtype: torch.dtype | None, *, trainable: bool) -> "Policy":
        # Buffers, such as rotary angles, keep their type and so stay exact.
        replacements: dict[int, Any] = {}
        for name, weight in self.model.named_parameters():
            is_trained = name in self._trained
            if not (is_trained or weight.is_meta) and dtype in (None, weight.dtype):
                replacements[id(weight)] = weight
                continue
            data = weight.detach().to(dtype or weight.dtype, copy=is_trained)
            replacements[id(weight)] = nn.Parameter(data, requires_grad=is_trained and trainable)
        return copy.deepcopy(self, replacements)


def copy_into(targets: dict[str, Tensor], weights: dict[str, Tensor]) -> None:
    """Copies `weights` in place, but for those that are the very same tensors."""
    for name, tensor in targets.items():
        if tensor.shape != weights[name].shape:
            raise ValueError(f"{name} is {list(weights[name].shape)}, not {list(tensor.shape)}")
        source = distribute_like(weights[name], tensor)
        if to_local(tensor).data_ptr() != to_local(source).data_ptr():
            tensor.copy_(source)


class ValueModel(nn.Module):
    """The critic's model: a copy of the policy's backbone, with a scalar head that starts at 0."""

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        hidden_size = policy.model.get_output_embeddings().weight.shape[1]
        self.backbone = policy.trained_copy()
        self.backbone.separate_head = True
        self.backbone.model.set_output_embeddings(nn.Identity())
        self.weight = nn.Parameter(torch.zeros(hidden_size, device=policy.device))
        self.bias = nn.Parameter(torch.zeros(1, device=policy.device))

    @property
    def device(self) -> torch.device:
        return self.weight.device

    def materialize(self) -> Self:
        self.backbone.materialize()
        return self

    def packs(self, examples: Sequence[Example], budget: int) -> Iterator[Pack]:
        return self.backbone.packs(examples, budget)

    def forward(self, pack: Pack) -> Tensor:
        """For each target, the value of all that comes before it."""
        hidden = self.backbone.hidden(pack.inputs).float()
        # Not a matmul, which autocast would round to bfloat16's three digits.
        return ((hidden * self.weight).sum(-1) + self.bias)[pack.sources]

    def weights(self) -> dict[str, Tensor]:
        return {name: p.detach() for name, p in self.named_parameters() if p.requires_grad}

    def load(self, weights: dict[str, Tensor]) -> None:
        copy_into(self.weights(), weights)
