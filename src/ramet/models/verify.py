"""Decides at load time whether the fast path computes what the stock model computes.

A layer that mixes tokens in a way that our hooks do not reach would run without an error and give
wrong numbers. So nothing is assumed from a model's name.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from ramet.distributed.fsdp import to_local
from ramet.errors import first_line
from ramet.kernels.attention import Layer
from ramet.kernels.recurrent import ScanInputs
from ramet.models.attention import IMPLEMENTATION, TiledBackend, Tree, set_attention
from ramet.models.device import autocast
from ramet.models.layers import decoder_layers, note_calls
from ramet.models.mixers import install_hooks, reference_kernels
from ramet.models.packing import Inputs
from ramet.models.policy import Policy
from ramet.models.recurrent import ConvShape, Mixers, ScanShape, TreeMixer
from ramet.models.selection import AttentionShape, require_close
from ramet.types import Example, Tokens

ATTENTION_LAYERS = {"full_attention", "sliding_attention"}
MIXER_LAYERS = {"linear_attention", "conv"}
SERVED_LAYERS = ATTENTION_LAYERS | MIXER_LAYERS | {"mlp", "moe"}
TOLERANCE = 5e-4
"""The largest difference in a logit that counts as rounding, as a share of the largest logit."""
HEAD_GAIN = 100
"""Random weights give logits so small that a soft-cap would leave them nearly as they are."""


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


class _RecordingMixer:
    def __init__(self, tree: Tree, device: torch.device) -> None:
        self._depths, self._device = tree.positions, device
        self.calls: list[ConvShape | ScanShape] = []

    def convolve(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return self._record(ConvShape(*weight.shape)).convolve(input, weight, bias)

    def scan(self, inputs: ScanInputs) -> Tensor:
        _, num_heads, value_dim = inputs.value.shape
        _, num_key_heads, key_dim = inputs.key.shape
        shape = ScanShape(num_heads, num_key_heads, key_dim, value_dim, inputs.beta is not None)
        return self._record(shape).scan(inputs)

    def for_compiled_layer(self, num_calls: int) -> None:
        """The probe is not compiled."""

    def _record(self, call: ConvShape | ScanShape) -> TreeMixer:
        self.calls.append(call)
        return TreeMixer(self._depths, Mixers((call,)), self._device)


@torch.no_grad()
def enable_fast_path(policy: Policy) -> str | None:
    """Turns on each part of the fast path that passes. Returns why the rest is off, if any is."""
    model = policy.model
    stock = model.config.get_text_config()._attn_implementation
    tokens = random_tokens(policy.vocabulary, 20)
    # Two sequences that part after a common prefix, and a shorter one that shares nothing.
    sequences = [tokens[:8], tokens[:4] + tokens[8:12], tokens[14:]]
    has_hooks = bool(install_hooks(model))
    try:
        # Eager attention is the reference because SDPA leaves out soft-capping.
        set_attention(model, "eager")
        with reference_kernels(model):
            expected = [_row_logits(policy, sequence) for sequence in sequences]
            _separate_head(policy, sequences[0])
        _check_layer_types(model, has_hooks)
        set_attention(model, IMPLEMENTATION)
        policy.attention, policy.mixers = _check_tree(policy, sequences, expected, has_hooks)
    except Exception as error:  # An unknown architecture can fail under the hook in any way.
        set_attention(model, stock)
        return str(error) if isinstance(error, _MismatchError) else first_line(error)
    policy.fast = True
    return None


def _row_logits(policy: Policy, sequence: Tokens) -> Tensor:
    return policy.logits(policy.hidden(Inputs(torch.tensor([sequence], device=policy.device))))


def _separate_head(policy: Policy, sequence: Tokens) -> None:
    head = policy.model.get_output_embeddings()
    if type(head) is not nn.Linear:
        raise _MismatchError("its output head is not one linear layer")
    with head.register_forward_hook(lambda _, __, logits: HEAD_GAIN * logits):
        expected = _row_logits(policy, sequence)
        policy.separate_head = True
        try:
            _compare("its output head", _row_logits(policy, sequence), expected)
        except Exception:
            policy.separate_head = False
            raise


def _layer_types(model: Any) -> Sequence[str]:
    return getattr(model.config.get_text_config(), "layer_types", None) or ()


def _check_layer_types(model: Any, has_hooks: bool) -> None:
    if others := set(_layer_types(model)) - SERVED_LAYERS:
        raise _MismatchError(f"it has layers of type {', '.join(sorted(others))}")
    # Some hybrids do not declare it, though they pass their arguments on as the hooks need.
    if not (model.is_backend_compatible() or has_hooks or model.config.model_type == "gpt2"):
        raise _MismatchError("its attention cannot be replaced")


def _check_tree(
    policy: Policy, sequences: Sequence[Tokens], expected: list[Tensor], has_hooks: bool
) -> tuple[list[AttentionShape], Mixers | None]:
    model, device, tree = policy.model, policy.device, Tree(sequences)
    backend, mixer = _RecordingBackend(tree, device), _RecordingMixer(tree, device)
    with _calls_by_layer(model, backend, mixer) as calls:
        inputs = Inputs.of_tree(tree, backend, device, mixer if has_hooks else None)
        logits = policy.logits(policy.hidden(inputs))
    if not mixer.calls and (unserved := MIXER_LAYERS.intersection(_layer_types(model))):
        raise _MismatchError(
            f"transformers {transformers.__version__} has no hook for its layers of type "
            f"{min(unserved)}, though upgrading transformers may bring one"
        )
    for path, wanted in zip(tree.paths, expected, strict=True):
        _compare("a packed forward pass", logits[path], wanted)
    if not backend.shapes:
        raise _MismatchError("it has no attention")
    # These sequences are too short to show a missing window, so see that it was passed on.
    window = getattr(model.config.get_text_config(), "sliding_window", None) or None
    types = ATTENTION_LAYERS.intersection(_layer_types(model) or ["sliding_attention"])
    windows = {window if kind == "sliding_attention" else None for kind in types}
    if {shape.window for shape in backend.shapes} != windows:
        raise _MismatchError("its sliding window does not reach the attention function")
    if not mixer.calls:
        return backend.shapes, None
    note_calls(model, [calls[layer] for layer in decoder_layers(model)])
    return backend.shapes, Mixers(tuple(mixer.calls))


@contextmanager
def _calls_by_layer(
    model: nn.Module, backend: _RecordingBackend, mixer: _RecordingMixer
) -> Iterator[dict[nn.Module, tuple[int, int]]]:
    """Counts each layer's calls of attention, and of a mixer."""
    calls: dict[nn.Module, tuple[int, int]] = {}

    def count(layer: nn.Module, *_: Any) -> None:
        before = [sum(earlier[kind] for earlier in calls.values()) for kind in (0, 1)]
        calls[layer] = len(backend.shapes) - before[0], len(mixer.calls) - before[1]

    with ExitStack() as handles:
        for layer in decoder_layers(model):
            handles.enter_context(layer.register_forward_hook(count))
        yield calls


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
