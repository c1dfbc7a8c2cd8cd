"""Incremental decoding on the fast path: rows that start from a prompt, step, fork and end."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ramet.model.cache import DecodeLayout, PrefillLayout, Store
from ramet.model.packing import Inputs
from ramet.model.policy import Policy
from ramet.model.tree import Tree, split_trees
from ramet.records import Tokens


class Decoder:
    """Owns the keys and values of one batch. Dropping it releases them."""

    def __init__(self, policy: Policy, max_rows: int, pack_tokens: int) -> None:
        self._policy = policy
        self._device = policy.device
        self._pack_tokens = pack_tokens
        self._prompts, self._rows = Store(max_rows), Store(max_rows)
        self._prompt_lengths: list[int] = []
        self._row_prompts: list[int] = []
        self._row_lengths: list[int] = []

    def admit(self, prompts: Sequence[Tokens]) -> Tensor:
        """Appends a row for each prompt. Returns the new rows' last hidden states."""
        first = len(self._prompt_lengths)
        last_states: dict[int, Tensor] = {}
        for members in split_trees(prompts, self._pack_tokens):
            tree = Tree([prompts[i] for i in members])
            layout = PrefillLayout(tree, self._prompts, [first + i for i in members], self._device)
            inputs = Inputs.flat(tree.tokens, tree.positions, layout, self._device)
            hidden = self._policy.hidden(inputs)[[path[-1] for path in tree.paths]]
            last_states.update(zip(members, hidden, strict=True))
        self._prompt_lengths += map(len, prompts)
        self._row_prompts += range(first, first + len(prompts))
        self._row_lengths += [0] * len(prompts)
        return torch.stack([last_states[i] for i in range(len(prompts))])

    def step(self, tokens: Sequence[int]) -> Tensor:
        """Appends one token to each row. Returns the rows' new hidden states."""
        lengths, prompts, own = self._prompt_lengths, self._row_prompts, self._row_lengths
        layout = DecodeLayout((self._prompts, self._rows), lengths, prompts, own, self._device)
        positions = [lengths[prompt] + length for prompt, length in zip(prompts, own, strict=True)]
        self._row_lengths = [length + 1 for length in own]
        return self._policy.hidden(Inputs.flat(tokens, positions, layout, self._device))

    def branch(self, parents: Sequence[int]) -> list[int]:
        """Replaces the rows by one for each entry of `parents`, which continues that row.

        A row that is named twice forks, and one that is not named ends. Returns the new rows'
        order, as indices into `parents`.
        """
        order = fewest_moves(parents)
        sources = [parents[i] for i in order]
        self._row_lengths = [self._row_lengths[row] for row in sources]
        self._rows.rearrange(sources, max(self._row_lengths, default=0), self._device)
        self._keep_prompts([self._row_prompts[row] for row in sources])
        return order

    def numbers_per_token(self) -> int:
        return self._prompts.numbers_per_token()

    def _keep_prompts(self, row_prompts: list[int]) -> None:
        alive = sorted(set(row_prompts))
        sources = [alive[i] for i in fewest_moves(alive)]
        self._prompt_lengths = [self._prompt_lengths[prompt] for prompt in sources]
        self._prompts.rearrange(sources, max(self._prompt_lengths, default=0), self._device)
        slots = {prompt: slot for slot, prompt in enumerate(sources)}
        self._row_prompts = [slots[prompt] for prompt in row_prompts]


def fewest_moves(sources: Sequence[int]) -> list[int]:
    """An order of the entries that leaves as many as possible in the slot that they come from."""
    staying = {slot: i for i, slot in enumerate(sources) if slot < len(sources)}
    moving = (i for i, slot in enumerate(sources) if staying.get(slot) != i)
    return [staying[slot] if slot in staying else next(moving) for slot in range(len(sources))]
