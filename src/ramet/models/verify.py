"""Decides at load time whether the fast path computes what the stock model computes.

A layer that mixes tokens outside attention, such as a convolution or a recurrence, would run under
our hook without an error and give wrong numbers. So nothing is assumed from a model's name.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ramet.distributed.fsdp import to_local
from ramet.errors import first_line
from ramet.kernels.attention import Layer
from ramet.models.attention import IMPLEMENTATION, TiledBackend, Tree
from ramet.models.device import autocast
from ramet.models.packing import Inputs
from ramet.models.policy import Policy
from ramet.models.selection import AttentionShape, require_close
from ramet.types import Example, Tokens

SERVED_LAYERS = {"full_attention", "sliding_attention"}
TOLERANCE = 5e-4
"""The largest difference in a logit that counts as rounding, as a share of the largest logit."""


class _MismatchError(Exception):
    pass


class _RecordingBackend(TiledBackend):
    def __init__(self, tree: Tree, device: torch.device) -> None:
        super().__init__(tree, device)
        self.shapes: list[AttentionShape] = []

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if key.shape != value.shape:
            raise _MismatchError("its keys and values differ in size")
        sizes = query.shape[1], key.shape[1], key.shape[2]
        sinks = layer.sinks is not None
        self.shapes.append(AttentionShape(*sizes, layer.scale, layer.window, layer.softcap, sinks))
        return super().attend(layer, query, key, value)


@torch.no_grad()
def enable_fast_path(policy: Policy) -> str | None:
    """Turns on each part of the fast path that passes. Returns why the rest is off, if any is."""
    model = policy.model
    stock = model.config._attn_implementation
    tokens = random_tokens(policy.vocabulary, 20)
    # Two sequences that part after a common prefix, and a shorter one that shares nothing.
    sequences = [tokens[:8], tokens[:4] + tokens[8:12], tokens[14:]]
    try:
        # Eager attention is the reference because SDPA leaves out soft-capping.
        model.set_attn_implementation("eager")
        expected = [_row_logits(policy, sequence) for sequence in sequences]
        policy.separate_head = True
        try:
            if type(model.get_output_embeddings()) is not nn.Linear:
                raise _MismatchError("its output head is not one linear layer")
            _compare("its output head", _row_logits(policy, sequences[0]), expected[0])
        except Exception:
            policy.separate_head = False
            raise
        _check_layer_types(model)
        model.set_attn_implementation(IMPLEMENTATION)
        policy.attention = _check_tree(policy, sequences, expected)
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


def _check_tree(
    policy: Policy, sequences: Sequence[Tokens], expected: list[Tensor]
) -> list[AttentionShape]:
    tree = Tree(sequences)
    backend = _RecordingBackend(tree, policy.device)
    logits = policy.logits(policy.hidden(Inputs.of_tree(tree, backend, policy.device)))
    for path, wanted in zip(tree.paths, expected, strict=True):
        _compare("a packed forward pass", logits[path], wanted)
    # These sequences are too short to show a missing window, so see that it was passed on.
    config = policy.model.config.get_text_config()
    window = getattr(config, "sliding_window", None) or None
    types = getattr(config, "layer_types", None) or ["sliding_attention"]
    windows = {window if kind == "sliding_attention" else None for kind in types}
    if {shape.window for shape in backend.shapes} != windows:
        raise _MismatchError("its sliding window does not reach the attention function")
    return backend.shapes


def enable_compiling(policy: Policy, dtype: torch.dtype) -> str | None:
    """Compiles the update, if that gives eager's results. Returns why not, if it does not.

    The compiler tunes its code to the first sizes that it sees. They are always those of this
    pack, so a resumed run rounds as an unbroken one does.
    """
    tokens = random_tokens(policy.vocabulary, 300)
    examples = [Example(tokens[:60], tokens[at : at + 80]) for at in (60, 140, 220)]

    def results() -> list[Tensor]:
        [pack] = policy.packs(examples, len(tokens))
        with autocast(policy.device, dtype):
            logprobs = policy(pack).logprobs
        logprobs.mean().backward()
        gradients = [to_local(p.grad) for p in policy.parameters() if p.grad is not None]
        starts = [gradient.flatten()[:4096] for gradient in gradients]
        return [logprobs.detach(), torch.cat(starts)]

    try:
        wanted = results()
        policy.zero_grad()
        policy.set_compiled(True)
        require_close(results(), wanted, 0.01 if dtype == torch.float32 else 0.3)
    except Exception as error:  # The compiler can fail in any way.
        policy.set_compiled(False)
        return first_line(error)
    finally:
        policy.zero_grad()
    return None


def random_tokens(vocabulary: int, count: int) -> Tokens:
    """Random token ids, which are the same at every call."""
    generator = torch.Generator().manual_seed(0)
    return tuple(torch.randint(vocabulary, (count,), generator=generator).tolist())


def same_logits(actual: Tensor, expected: Tensor) -> bool:
    largest_gap = TOLERANCE * expected.abs().max()
    return actual.shape == expected.shape and bool((actual - expected).abs().max() <= largest_gap)


def _compare(what: str, actual: Tensor, expected: Tensor) -> None:
    if not same_logits(actual, expected):
        raise _MismatchError(f"{what} does not give the stock model's logits")
