"""Decides at load time whether the fast path computes what the stock model computes.

A layer that mixes tokens outside attention, such as a convolution or a recurrence, would run under
our hook without an error and give wrong numbers. So nothing is assumed from a model's name.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ramet.errors import first_line
from ramet.model.attention import IMPLEMENTATION, Layer
from ramet.model.decoder import Decoder
from ramet.model.linear import CpuLinear
from ramet.model.packing import Inputs
from ramet.model.policy import Policy
from ramet.model.tree import Tree, TreeLayout
from ramet.records import Tokens

SERVED_LAYERS = {"full_attention", "sliding_attention"}
TOLERANCE = 5e-4
"""The largest difference in a logit that counts as rounding, as a share of the largest logit."""


class _MismatchError(Exception):
    pass


class _RecordingLayout(TreeLayout):
    def __init__(self, tree: Tree, device: torch.device) -> None:
        super().__init__(tree, device)
        self.windows: set[int | None] = set()

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        self.windows.add(layer.window)
        return super().attend(layer, query, key, value)


@torch.no_grad()
def enable_fast_path(policy: Policy) -> str | None:
    """Turns on each part of the fast path that passes. Returns why the rest is off, if any is."""
    model = policy.model
    stock = model.config._attn_implementation
    vocabulary = model.get_input_embeddings().weight.shape[0]
    tokens = torch.randint(vocabulary, (20,), generator=torch.Generator().manual_seed(0)).tolist()
    # Two sequences that part after a common prefix, and a shorter one that shares nothing.
    sequences = [tuple(tokens[:8]), tuple(tokens[:4] + tokens[8:12]), tuple(tokens[14:])]
    try:
        # Eager attention is the reference because SDPA leaves out soft-capping.
        model.set_attn_implementation("eager")
        expected = [_row_logits(policy, sequence) for sequence in sequences]
        policy.separate_head = True
        try:
            if type(model.get_output_embeddings()) not in (nn.Linear, CpuLinear):
                raise _MismatchError("its output head is not one linear layer")
            _compare("its output head", _row_logits(policy, sequences[0]), expected[0])
        except Exception:
            policy.separate_head = False
            raise
        _check_layer_types(model)
        model.set_attn_implementation(IMPLEMENTATION)
        _check_tree(policy, sequences, expected)
        _check_decoding(policy, sequences, expected)
    except Exception as error:  # An unknown architecture can fail under the hook in any way.
        model.set_attn_implementation(stock)
        return str(error) if isinstance(error, _MismatchError) else first_line(error)
    policy.fast = True
    return None


def _row_logits(policy: Policy, sequence: Tokens) -> Tensor:
    return policy.logits(policy.hidden(Inputs(torch.tensor([sequence], device=policy.device))))


def _check_layer_types(model: Any) -> None:
    types = getattr(model.config.get_text_config(), "layer_types", None) or ()
    if others := set(types) - SERVED_LAYERS:
        raise _MismatchError(f"it has layers of type {', '.join(sorted(others))}")
    if not model.is_backend_compatible() and model.config.model_type != "gpt2":
        raise _MismatchError("its attention cannot be replaced")


def _check_tree(policy: Policy, sequences: Sequence[Tokens], expected: list[Tensor]) -> None:
    tree = Tree(sequences)
    layout = _RecordingLayout(tree, policy.device)
    inputs = Inputs.flat(tree.tokens, tree.positions, layout, policy.device)
    logits = policy.logits(policy.hidden(inputs))
    for path, wanted in zip(tree.paths, expected, strict=True):
        _compare("a packed forward pass", logits[path], wanted)
    # These sequences are too short to show a missing window, so see that it was passed on.
    config = policy.model.config.get_text_config()
    window = getattr(config, "sliding_window", None) or None
    types = getattr(config, "layer_types", None) or ["sliding_attention"]
    if layout.windows != {window if kind == "sliding_attention" else None for kind in types}:
        raise _MismatchError("its sliding window does not reach the attention function")


def _check_decoding(policy: Policy, sequences: Sequence[Tokens], expected: list[Tensor]) -> None:
    decoder = Decoder(policy, len(sequences), pack_tokens=64)
    decoder.admit([sequence[:-2] for sequence in sequences])
    for back in (-2, -1):
        logits = policy.logits(decoder.step([sequence[back] for sequence in sequences]))
        _compare("decoding", logits, torch.stack([wanted[back] for wanted in expected]))
    policy.cached_per_token = decoder.numbers_per_token()


def _compare(what: str, found: Tensor, wanted: Tensor) -> None:
    if found.shape != wanted.shape or not (
        (found - wanted).abs().max() <= TOLERANCE * wanted.abs().max()
    ):
        raise _MismatchError(f"{what} does not give the stock model's logits")
