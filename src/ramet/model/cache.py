"""The keys and values kept while decoding, and attention over them.

A prompt's are stored once, however many rows continue it. Each row stores only its own tokens.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from ramet.model.attention import Layer, additive_mask, attention_part
from ramet.model.tree import Tree, TreeLayout, gather_tiles

SLOT_BLOCK = 8
TOKEN_BLOCK = 32
MASK_TYPE = torch.float32


class Store:
    """For each layer, keys and values of shape [slots, heads, tokens, size], grown in blocks."""

    def __init__(self, max_slots: int) -> None:
        self._max_slots = max_slots
        self._layers: dict[int, list[Tensor]] = {}

    def view(
        self, layer: int, slots: int, tokens: int, like: Sequence[Tensor] = ()
    ) -> list[Tensor]:
        """A layer's first slots and tokens. `like` is a key and a value to take the shapes from."""
        if layer not in self._layers:
            self._layers[layer] = [x.new_zeros(0, x.shape[1], 0, x.shape[2]) for x in like]
        held = self._layers[layer][0].shape
        if slots > held[0] or tokens > held[2]:
            room = min(slots + -slots % SLOT_BLOCK, max(slots, self._max_slots))
            self._layers[layer] = [
                _grown(x, room, whole_blocks(tokens)) for x in self._layers[layer]
            ]
        return [x[:slots, :, :tokens] for x in self._layers[layer]]

    def rearrange(self, sources: Sequence[int], tokens: int, device: torch.device) -> None:
        """Slot i takes the first `tokens` of slot `sources[i]`. Only what differs is copied."""
        moves = [(slot, source) for slot, source in enumerate(sources) if slot != source]
        if not moves or not tokens:
            return
        slots = max(len(sources), max(sources) + 1)
        to, origin = torch.tensor(moves, device=device).T
        for layer in self._layers:
            for states in self.view(layer, slots, tokens):
                states[to] = states[origin]

    def numbers_per_token(self) -> int:
        return sum(x.shape[1] * x.shape[3] for pair in self._layers.values() for x in pair)


def whole_blocks(tokens: int) -> int:
    return tokens + -tokens % TOKEN_BLOCK


def _grown(states: Tensor, slots: int, tokens: int) -> Tensor:
    more_slots, more_tokens = slots - states.shape[0], tokens - states.shape[2]
    # Zeros, because a masked weight of 0 times uninitialised memory can be NaN.
    return functional.pad(states, (0, 0, 0, max(more_tokens, 0), 0, 0, 0, max(more_slots, 0)))


class PrefillLayout:
    """Attends within a tree of prompts, and keeps each prompt's keys and values in its slot."""

    def __init__(self, tree: Tree, store: Store, slots: list[int], device: torch.device) -> None:
        self._tree_layout = TreeLayout(tree, device)
        self._store = store
        self._slots = torch.tensor(slots, device=device)
        self._extent = (max(slots) + 1, max(map(len, tree.paths)))
        self._paths = _padded(tree.paths, device)

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        stored = self._store.view(layer.index, *self._extent, like=(key, value))
        for kept, new in zip(stored, (key, value), strict=True):
            kept[self._slots] = new[self._paths].transpose(1, 2)
        return self._tree_layout.attend(layer, query, key, value)


class DecodeLayout:
    """One new token for each row, which attends to the row's prompt and to the row's own tokens."""

    def __init__(
        self,
        stores: tuple[Store, Store],
        prompt_lengths: list[int],
        row_prompts: list[int],
        row_lengths: list[int],
        device: torch.device,
    ) -> None:
        self._prompts, self._rows = stores
        self._prompt_extent = (len(prompt_lengths), max(prompt_lengths))
        self._row_extent = (len(row_lengths), max(row_lengths) + 1)
        members: list[list[int]] = [[] for _ in prompt_lengths]
        seats = []
        for row, prompt in enumerate(row_prompts):
            seats.append(len(members[prompt]))
            members[prompt].append(row)
        self._members = _padded(members, device)
        width = self._members.shape[1]
        seats = [prompt * width + seat for prompt, seat in zip(row_prompts, seats, strict=True)]
        starts = [prompt_lengths[prompt] for prompt in row_prompts]
        table = [list(range(len(seats))), seats, row_lengths, starts]
        self._row, self._seat, self._length, self._start = torch.tensor(table, device=device)
        self._masks: dict[int | None, list[Tensor]] = {}

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        prompt_mask, own_mask = self._mask(layer.window)
        own_keys, own_values = self._rows.view(layer.index, *self._row_extent, like=(key, value))
        own_keys[self._row, :, self._length] = key
        own_values[self._row, :, self._length] = value
        # The query heads that share a key head become that head's queries.
        query = query.contiguous()
        folded = query.view(*key.shape[:2], -1, query.shape[2])
        own, own_weight = attention_part(layer, folded, own_keys, own_values, own_mask)
        shared, weight = self._over_prompts(layer, query, prompt_mask)
        weight = weight.view(own_weight.shape)
        own_share = (own_weight - weight).sigmoid_().unsqueeze(-1).to(own.dtype)
        result = shared.view(own.shape).lerp_(own, own_share)
        if layer.sinks is not None:
            total = torch.logaddexp(weight, own_weight)
            result *= (total - layer.sinks.view(total.shape[1:])).sigmoid_().unsqueeze(-1)
        return result.flatten(1, 2)

    def _over_prompts(self, layer: Layer, query: Tensor, mask: Tensor) -> list[Tensor]:
        """A prompt's rows are its queries, so its keys are read once and never copied."""
        keys, values = self._prompts.view(layer.index, *self._prompt_extent)
        parts = attention_part(layer, gather_tiles(query, self._members), keys, values, mask)
        return [x.transpose(1, 2).flatten(0, 1).index_select(0, self._seat) for x in parts]

    def _mask(self, window: int | None) -> list[Tensor]:
        """[prompts, 1, seats, prompt tokens] and [rows, 1, 1, own tokens]."""
        if window not in self._masks:
            start, length = self._start[:, None], self._length[:, None]
            in_prompt = torch.arange(self._prompt_extent[1], device=start.device)
            in_row = torch.arange(self._row_extent[1], device=start.device)
            shared = additive_mask(in_prompt < start, start + length - in_prompt, window, MASK_TYPE)
            own = additive_mask(in_row <= length, length - in_row, window, MASK_TYPE)
            # A window can hide a whole prompt, whose part must then weigh 0 and not be NaN.
            self._masks[window] = [
                shared.clamp(min=-1e30)[self._members, None].transpose(1, 2),
                own[:, None, None],
            ]
        return self._masks[window]


def _padded(indices: Sequence[list[int]], device: torch.device) -> Tensor:
    width = max(map(len, indices))
    return torch.tensor([row + [0] * (width - len(row)) for row in indices], device=device)
