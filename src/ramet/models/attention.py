"""The one hook into transformers, and the attention backends for a prefix tree.

The model sees one flat row of tokens with explicit positions. Only the backend that comes with the
call knows which token attends to which, so it applies causality, windows, soft-capping and sinks.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any, Literal, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from ramet.kernels import attention
from ramet.kernels.attention import Layer
from ramet.kernels.cpu import fastest_fp32, onednn_keeps_fp32
from ramet.kernels.tree import tree_attention
from ramet.models.device import upload
from ramet.pictures import PictureToken, find_pictures
from ramet.types import Tokens

FLASH_HEAD_DIM = 256
IMPLEMENTATION, TOWER_ON_CPU = "ramet", "ramet_tower"
BothWays = Literal["never", "always", "in windows"]
"""In which layers a picture's tokens also see its later ones, as they do in Gemma."""


class AttentionBackend(Protocol):
    """Computes attention for one forward pass, in place of the model's own kernel."""

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """All are [tokens, heads, head_dim]. Key and value may have fewer heads."""
        ...

    def for_compiled_layer(self) -> "AttentionBackend | None":
        """What the next layer needs, in a form that is the same for every layer.

        None has the layer run eagerly.
        """
        ...


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    ramet_backend: AttentionBackend,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    if attention_mask is not None:
        raise NotImplementedError("the model makes an attention mask of its own")
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    layer = Layer(scale, sliding_window, softcap, s_aux)
    # Under autocast the rotary embedding leaves queries and keys in fp32, and values not.
    query, key, value = (x.squeeze(0).transpose(0, 1).to(value.dtype) for x in (query, key, value))
    return ramet_backend.attend(layer, query, key, value).unsqueeze(0), None


def _attend_in_tower(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    **options: Any,
) -> tuple[Tensor, None]:
    """Torch's own attention, in fp32: only then can oneDNN compute it, at twice the speed."""
    with fastest_fp32(), torch.autocast("cpu", enabled=False):
        states = query.float(), key.float(), value.float()
        if attention_mask is not None and attention_mask.is_floating_point():
            attention_mask = attention_mask.float()
        result, _ = sdpa_attention_forward(module, *states, attention_mask, **options)
    return result.to(value.dtype), None


AttentionInterface.register(IMPLEMENTATION, _attend)
AttentionInterface.register(TOWER_ON_CPU, _attend_in_tower)
AttentionMaskInterface.register(TOWER_ON_CPU, sdpa_mask)


def use_onednn_in_tower(model: Any) -> None:
    tower = getattr(model.config, "vision_config", None)
    if getattr(tower, "_attn_implementation", None) == "sdpa" and onednn_keeps_fp32():
        model.set_attn_implementation({"vision_config": TOWER_ON_CPU})


def set_attention(model: Any, implementation: str) -> None:
    """For the language model. A vision tower keeps its own."""
    text = model.config.get_text_config()
    parts = [key for key in model.config.sub_configs if getattr(model.config, key) is text]
    model.set_attn_implementation(dict.fromkeys(parts, implementation) or implementation)


class Placed(NamedTuple):
    """A picture among the tokens of one call of the model, counted through all its rows."""

    token: PictureToken
    places: list[int]
    end: int
    """Where the tokens that follow the picture end."""


def pictures_in_rows(rows: Sequence[Tokens]) -> list[Placed]:
    """The rows are equally long."""
    return [
        Placed(token, [n * len(row) + place for place in places], (n + 1) * len(row))
        for n, row in enumerate(rows)
        if min(row) < 0
        for token, places in find_pictures(row)
    ]


class Tree:
    """Sequences as a prefix tree: each adds the tokens that it does not share with the last.

    That is depth-first order, so token j is an ancestor of token i (or i itself) exactly when
    `j <= i < ends[j]`.
    """

    def __init__(self, sequences: Sequence[Tokens]) -> None:
        self.tokens: list[int] = []
        self.positions: list[int] = []
        self.ends: list[int] = []
        self.paths: list[list[int]] = []
        """For each sequence, where each of its tokens is."""
        previous: Tokens = ()
        path: list[int] = []
        for sequence in sequences:
            shared = common_prefix(previous, sequence)
            start = len(self.tokens)
            self.tokens += sequence[shared:]
            self.positions += range(shared, len(sequence))
            self.ends += [0] * (len(sequence) - shared)
            path = path[:shared] + list(range(start, len(self.tokens)))
            for index in path:
                self.ends[index] = len(self.tokens)
            self.paths.append(path)
            previous = sequence
        found = find_pictures(self.tokens) if min(self.tokens, default=0) < 0 else []
        self.pictures = [Placed(token, places, self.ends[places[-1]]) for token, places in found]

    def reaches(self) -> list[int]:
        """For each token, the last that it sees if a picture's tokens see one another."""
        reaches = list(range(len(self.tokens)))
        for picture in self.pictures:
            for later, place in pairwise(reversed(picture.places)):
                reaches[place] = reaches[later] if later == place + 1 else place
        return reaches


def common_prefix(first: Tokens, second: Tokens) -> int:
    differences = (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))


class TiledBackend:
    """Attention within a tree: each token attends to its ancestors."""

    def __init__(self, tree: Tree, device: torch.device, both_ways: BothWays = "never") -> None:
        rows = [tree.positions, tree.ends, *([] if both_ways == "never" else [tree.reaches()])]
        self._layout = torch.tensor(rows, dtype=torch.int32, device="cpu")
        self._only_in_windows = both_ways == "in windows"

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        is_causal = self._only_in_windows and layer.window is None
        layout = self._layout[:2] if is_causal else self._layout
        settings = layout, layer.scale, layer.window, layer.softcap
        result: Tensor = tree_attention(query, key, value, layer.sinks, *settings)
        return result

    def for_compiled_layer(self) -> "TiledBackend | None":
        """Torch would compile again for a single token."""
        return self if self._layout.shape[1] > 1 else None


class VarlenBackend(TiledBackend):
    """Attention within a tree by FlashAttention, which needs no mask.

    The tokens that a sequence adds to the tree are its queries, and its whole path gives its keys.
    A layer that FlashAttention cannot compute goes by tiles.
    """

    def __init__(self, tree: Tree, device: torch.device) -> None:
        super().__init__(tree, device)
        query_starts, paths = [0], []
        for path in tree.paths:
            if path and path[-1] >= query_starts[-1]:
                query_starts.append(path[-1] + 1)
                paths.append(path)
        key_starts = [0, *accumulate(map(len, paths))]
        self._query_starts = upload(torch.tensor(query_starts, dtype=torch.int32), device)
        self._key_starts = upload(torch.tensor(key_starts, dtype=torch.int32), device)
        self._keys = upload(torch.tensor([index for path in paths for index in path]), device)
        # Kept as a tensor's size, which a compiled layer lets vary.
        self._longest = torch.empty(max(map(len, paths)), device=device)

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if layer.softcap is not None or query.shape[2] > FLASH_HEAD_DIM or query.shape[2] % 8:
            return super().attend(layer, query, key, value)
        key, value = key.index_select(0, self._keys), value.index_select(0, self._keys)
        return attention.varlen_attention(
            layer, query, key, value, self._query_starts, self._key_starts, self._longest.shape[0]
        )

    def for_compiled_layer(self) -> "VarlenBackend | None":
        return self if len(self._longest) > 1 else None


def tree_backend(
    tree: Tree, device: torch.device, kernel: str, both_ways: BothWays = "never"
) -> AttentionBackend:
    """`kernel` is that of `Kernels.packs`."""
    if tree.pictures and both_ways != "never":
        return TiledBackend(tree, device, both_ways)
    return VarlenBackend(tree, device) if kernel == "varlen" else TiledBackend(tree, device)
