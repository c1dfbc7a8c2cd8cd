"""Examples gathered into packs, each of which is one forward pass within a token budget.

A pack is a prefix tree: a group becomes `[prompt | c1 | c2 ...]`, with each completion's positions
restarting after the prompt. The same rule shares a system prompt, and merges equal completions.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ramet.models.attention import AttentionBackend, Tree, common_prefix, tree_backend
from ramet.types import Example, Tokens


@dataclass(frozen=True, slots=True)
class Inputs:
    """One call of the backbone: a flat row with its attention backend, or right-padded rows."""

    token_ids: Tensor
    positions: Tensor | None = None
    backend: AttentionBackend | None = None

    @classmethod
    def flat(
        cls,
        tokens: Sequence[int],
        positions: Sequence[int],
        backend: AttentionBackend,
        device: torch.device,
    ) -> "Inputs":
        both = torch.tensor([tokens, positions], device=device)
        return cls(both[:1], both[1:], backend)


@dataclass(frozen=True, slots=True)
class Pack:
    """The examples of one forward pass."""

    members: list[int]
    """Which examples these are. `targets` holds their completions, in this order."""
    inputs: Inputs
    targets: Tensor
    sources: Tensor
    """For each target, the input token that predicts it. Many targets can have one source."""
    lengths: list[int]
    """Of each member's completion."""
    recall: dict[int, Any] = field(default_factory=dict)
    """The products that decoding has kept for it. See `linear.Recall`."""

    def padded(self, values: Tensor) -> Tensor:
        """From [targets, ...] to [members, longest, ...], padded with 0."""
        return pad_sequence(list(torch.split(values, self.lengths)), batch_first=True)

    def mask(self) -> Tensor:
        return self.padded(torch.ones_like(self.targets, dtype=torch.bool))


def shared_packs(
    examples: Sequence[Example], budget: int, device: torch.device, kernel: str
) -> Iterator[Pack]:
    """Packs in which a common prefix appears once. A group over the budget spans several."""
    sequences = [_read_tokens(example) for example in examples]
    for members in split_trees(sequences, budget):
        tree = Tree([sequences[i] for i in members])
        inputs = Inputs.flat(
            tree.tokens, tree.positions, tree_backend(tree, device, kernel), device
        )
        yield _pack(examples, members, inputs, tree.paths)


def padded_packs(examples: Sequence[Example], budget: int, device: torch.device) -> Iterator[Pack]:
    """Packs of one row an example. Padding on the right cannot reach a causal model's results."""
    sequences = [_read_tokens(example) for example in examples]
    waiting = sorted(range(len(examples)), key=lambda i: -len(sequences[i]))
    while waiting:
        width = len(sequences[waiting[0]])
        count = max(1, budget // width)
        members, waiting = waiting[:count], waiting[count:]
        rows = [sequences[i] + (0,) * (width - len(sequences[i])) for i in members]
        paths = [range(n * width, n * width + len(sequences[i])) for n, i in enumerate(members)]
        yield _pack(examples, members, Inputs(torch.tensor(rows, device=device)), paths)


def _read_tokens(example: Example) -> Tokens:
    """The last token is only predicted, so the model need not read it."""
    return example.prompt + example.completion[:-1]


def _pack(
    examples: Sequence[Example], members: list[int], inputs: Inputs, paths: Sequence[Sequence[int]]
) -> Pack:
    targets: list[int] = []
    sources: list[int] = []
    for index, path in zip(members, paths, strict=True):
        targets += examples[index].completion
        sources += path[len(examples[index].prompt) - 1 :]
    both = torch.tensor([targets, sources], device=inputs.token_ids.device)
    lengths = [len(examples[index].completion) for index in members]
    return Pack(members, inputs, targets=both[0], sources=both[1], lengths=lengths)


def split_trees(sequences: Sequence[Tokens], budget: int) -> Iterator[list[int]]:
    """Indices of the sequences, in sorted runs whose tree has at most `budget` tokens.

    What a run shares with the one before is computed twice, so once a run is half full it ends
    where that is least: between groups, if it can. A sequence over the budget is never cut.
    """
    order = sorted(range(len(sequences)), key=sequences.__getitem__)
    shared = [0, *(common_prefix(sequences[a], sequences[b]) for a, b in pairwise(order)), 0]
    start = 0
    while start < len(order):
        end, size = start + 1, len(sequences[order[start]])
        cuts = []
        while end < len(order):
            added = len(sequences[order[end]]) - shared[end]
            if added and size + added > budget:
                break
            if 2 * size >= budget:
                cuts.append(end)
            end, size = end + 1, size + added
        end = min([end, *reversed(cuts)], key=shared.__getitem__)
        yield order[start:end]
        start = end
