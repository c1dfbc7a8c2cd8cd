"""Examples gathered into packs, each of which is one forward pass within a token budget.

A pack is a prefix tree: a group becomes `[prompt | c1 | c2 ...]`, with each completion's positions
restarting after the prompt. The same rule shares a system prompt, and merges equal completions.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from ramet.models.attention import (
    AttentionBackend,
    BothWays,
    Placed,
    Tree,
    common_prefix,
    pictures_in_rows,
    tree_backend,
)
from ramet.models.device import upload
from ramet.models.mixers import MixerBackend
from ramet.models.recurrent import Mixers, TreeMixer
from ramet.types import Example, Tokens


@dataclass(frozen=True, slots=True)
class Inputs:
    """One call of the backbone: a flat row with its attention backend, or right-padded rows."""

    token_ids: Tensor
    positions: Tensor | None = None
    backend: AttentionBackend | None = None
    mixer: MixerBackend | None = None
    """For a flat row of a hybrid, what computes its convolutions and recurrences."""
    pictures: Sequence[Placed] = ()

    @classmethod
    def of_tree(
        cls,
        tree: Tree,
        backend: AttentionBackend,
        device: torch.device,
        mixer: MixerBackend | None = None,
    ) -> "Inputs":
        both = upload(torch.tensor([tree.tokens, tree.positions]), device)
        return cls(both[:1], both[1:], backend, mixer, tree.pictures)


@dataclass(frozen=True, slots=True)
class Pack:
    """The examples of one forward pass. The host finds every index, so none waits for a GPU."""

    members: list[int]
    """Which examples these are. `targets` holds their completions, in this order."""
    inputs: Inputs
    targets: Tensor
    sources: Tensor
    """For each target, the input token that predicts it. Many targets can have one source."""
    distinct_sources: Tensor
    source_rows: Tensor
    """For each target, which of the distinct sources is its own."""
    mask: Tensor
    """[members, longest]: true where a member's completion has a token."""
    places: Tensor
    """For each target, where it is in the flattened mask."""

    def padded(self, values: Tensor) -> Tensor:
        """Splits [targets, ...] into [members, longest, ...], padded with 0."""
        zeros = values.new_zeros(self.mask.numel(), *values.shape[1:])
        return torch.unflatten(zeros.index_copy(0, self.places, values), 0, self.mask.shape)

    def unpadded(self, values: Tensor) -> Tensor:
        """The inverse of `padded`. The rows may be longer."""
        return values[:, : self.mask.shape[1]].flatten(0, 1).index_select(0, self.places)


def shared_packs(
    examples: Sequence[Example],
    budget: int,
    device: torch.device,
    kernel: str,
    mixers: Mixers | None = None,
    both_ways: BothWays = "never",
) -> Iterator[Pack]:
    """Packs in which a common prefix appears once. A group over the budget spans several.

    An example with several sequences stays in one pack, and is placed by its last one.
    """
    by_example = [example.sequences() for example in examples]
    last = [sequences[-1].tokens for sequences in by_example]
    extra = [
        sum(len(other.tokens) - common_prefix(other.tokens, final.tokens) for other in earlier)
        for *earlier, final in by_example
    ]
    for members in split_trees(last, budget, extra):
        packed = [sequence for i in members for sequence in by_example[i]]
        ordered = sorted(sequence.tokens for sequence in packed)
        tree = Tree(ordered)
        paths = dict(zip(ordered, tree.paths, strict=True))
        pairs = ((paths[sequence.tokens], sequence.sources) for sequence in packed)
        sources = [path[position] for path, positions in pairs for position in positions]
        mixer = None if mixers is None else TreeMixer(tree.positions, mixers, device)
        inputs = Inputs.of_tree(tree, tree_backend(tree, device, kernel, both_ways), device, mixer)
        yield _pack(examples, members, inputs, sources)


def padded_packs(examples: Sequence[Example], budget: int, device: torch.device) -> Iterator[Pack]:
    """Packs of one row a sequence. Padding on the right cannot reach a causal model's results."""
    by_example = [example.sequences() for example in examples]
    widths = [max(len(row.tokens) for row in rows) for rows in by_example]
    waiting = deque(sorted(range(len(examples)), key=lambda i: -widths[i]))
    while waiting:
        members = [waiting.popleft()]
        rows, width = list(by_example[members[0]]), widths[members[0]]
        while waiting and (len(rows) + len(by_example[waiting[0]])) * width <= budget:
            members.append(waiting.popleft())
            rows += by_example[members[-1]]
        ids = [row.tokens + (0,) * (width - len(row.tokens)) for row in rows]
        sources = [n * width + place for n, row in enumerate(rows) for place in row.sources]
        inputs = Inputs(upload(torch.tensor(ids), device), pictures=pictures_in_rows(ids))
        yield _pack(examples, members, inputs, sources)


def _pack(
    examples: Sequence[Example], members: list[int], inputs: Inputs, sources: list[int]
) -> Pack:
    """Only the completions' tokens are targets, so an observation reaches no head and no loss."""
    targets = [token for index in members for token in examples[index].completion]
    both = torch.tensor([targets, sources])
    distinct, rows = torch.unique(both[1], return_inverse=True)
    lengths = torch.tensor([len(examples[index].completion) for index in members])
    mask = torch.arange(int(lengths.max())) < lengths[:, None]
    tensors = *both, distinct, rows, mask, mask.flatten().nonzero().flatten()
    return Pack(members, inputs, *(upload(tensor, inputs.token_ids.device) for tensor in tensors))


def split_trees(
    sequences: Sequence[Tokens], budget: int, extra: Sequence[int] | None = None
) -> Iterator[list[int]]:
    """Indices of the sequences, in sorted runs whose tree has at most `budget` tokens.

    What a run shares with the one before is computed twice, so once a run is half full it ends
    where that is least: between groups, if it can. A sequence over the budget is never cut.
    `extra` has the further tokens that come with each sequence.
    """
    sizes = [len(tokens) + (extra[i] if extra else 0) for i, tokens in enumerate(sequences)]
    order = sorted(range(len(sequences)), key=sequences.__getitem__)
    shared = [0, *(common_prefix(sequences[a], sequences[b]) for a, b in pairwise(order)), 0]
    start = 0
    while start < len(order):
        end, size = start + 1, sizes[order[start]]
        cuts = []
        while end < len(order):
            added = sizes[order[end]] - shared[end]
            if added and size + added > budget:
                break
            if 2 * size >= budget:
                cuts.append(end)
            end, size = end + 1, size + added
        end = min([end, *reversed(cuts)], key=shared.__getitem__)
        yield order[start:end]
        start = end
