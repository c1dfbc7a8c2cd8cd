"""The critic's model: a copy of the policy's backbone, with a scalar head."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from ramet.models.packing import Pack
from ramet.models.policy import Policy, copy_into
from ramet.types import Example


class ValueModel(nn.Module):
    """With LoRA it has an adapter of its own on the policy's base. Every value starts at 0."""

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        size = policy.model.get_output_embeddings().weight.shape[1]
        self.backbone = policy.trained_copy()
        self.backbone.separate_head = True
        self.backbone.model.set_output_embeddings(nn.Identity())
        self.weight = nn.Parameter(torch.zeros(size, device=policy.device))
        self.bias = nn.Parameter(torch.zeros(1, device=policy.device))

    @property
    def device(self) -> torch.device:
        return self.weight.device

    def packs(self, examples: Sequence[Example], budget: int) -> Iterator[Pack]:
        return self.backbone.packs(examples, budget)

    def forward(self, pack: Pack) -> Tensor:
        """For each target, the value of all that comes before it."""
        hidden = self.backbone.hidden(pack.inputs).float()
        # Not a matrix product, which autocast would round to bfloat16's three digits.
        return ((hidden * self.weight).sum(-1) + self.bias)[pack.sources]

    def weights(self) -> dict[str, Tensor]:
        return {name: p.detach() for name, p in self.named_parameters() if p.requires_grad}

    def load(self, weights: dict[str, Tensor]) -> None:
        copy_into(self.weights(), weights)
