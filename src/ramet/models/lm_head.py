"""From hidden states to log-probabilities, without ever holding the logits of a whole pack."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ramet.kernels.compiled import compiled
from ramet.kernels.cpu import add_matmul, matmul
from ramet.models.linear import CpuLinear, dense_gradient

CPU_SLICE = 2**20
ACCELERATOR_SLICE = 2**26
"""How many logits are made at a time. On a CPU, few enough to stay in its cache."""
KEPT_LOGITS = 2**26
"""How many are kept for the backward pass, which makes the others again."""


@dataclass(frozen=True, slots=True)
class LogitTransform:
    """The step after `lm_head` in Granite, Cohere and Gemma: `cap * tanh(scale * logits / cap)`."""

    scale: float = 1.0
    cap: float | None = None

    @classmethod
    def of(cls, config: Any) -> "LogitTransform":
        multiplier = getattr(config, "logit_scale", None) or 1.0
        divisor = getattr(config, "logits_scaling", None) or 1.0
        return cls(multiplier / divisor, getattr(config, "final_logit_softcapping", None))

    def __call__(self, logits: Tensor) -> Tensor:
        if self.scale != 1.0:
            logits = logits * self.scale
        return logits if self.cap is None else torch.tanh(logits / self.cap) * self.cap

    def tempered(self, temperature: float) -> "LogitTransform":
        """This transform followed by a division by the temperature."""
        return LogitTransform(self.scale / temperature, self.cap and self.cap / temperature)

    def slope(self, transformed: Tensor) -> Tensor | float:
        """The derivative, from the result."""
        if self.cap is None:
            return self.scale
        return self.scale * (1 - (transformed / self.cap).square())


@dataclass(frozen=True, slots=True)
class LogprobOptions:
    """What is wanted of a pass beside the log-probability of each target."""

    temperature: float = 1.0
    entropy: bool = False
    top_k: int = 0
    """The log-probabilities of this many likeliest tokens too."""


class TokenScores(NamedTuple):
    """The head's output. It is a tuple, so that FSDP finds its tensors."""

    tokens: Tensor
    """[targets, width]: the tokens that were given, then any likeliest ones."""
    logprobs: Tensor
    """[targets, width]: the log-probability of each of them."""
    entropy: Tensor
    """[targets]; 0 unless it was asked for."""


def full_scores(
    logits: Tensor, rows: Tensor, tokens: Tensor, options: LogprobOptions
) -> TokenScores:
    """Scores the tokens under `softmax(logits)[rows]`, if the head cannot be applied apart."""
    logprobs = (logits / options.temperature).log_softmax(-1)
    likeliest = logprobs.topk(min(options.top_k, logprobs.shape[1])).indices
    tokens = torch.cat([tokens, likeliest[rows]], 1)
    entropy = logprobs.new_zeros(len(logprobs))
    if options.entropy:
        entropy = -(logprobs.exp() * logprobs.clamp(min=-1e4)).sum(-1)
    return TokenScores(tokens, logprobs[rows[:, None], tokens], entropy[rows])


def sliced_scores(
    head: nn.Linear,
    transform: LogitTransform,
    hidden: Tensor,
    rows: Tensor,
    tokens: Tensor,
    options: LogprobOptions,
    *,
    fused: bool = False,
) -> TokenScores:
    """Scores tokens [targets, width], each under the softmax of its row of `hidden` in `rows`.

    With `fused`, all that is done to a slice's logits between its matmuls is compiled.
    """
    device = hidden.device.type
    if torch.is_autocast_enabled(device):
        hidden = hidden.to(torch.get_autocast_dtype(device))
    apply: Any = _SlicedScores.apply
    transform = transform.tempered(options.temperature)
    keep = torch.is_grad_enabled()
    onednn = isinstance(head, CpuLinear) and head.uses_onednn(hidden)
    tokens, logprobs, entropy = apply(
        hidden, head.weight, head.bias, rows, tokens, transform, options, keep, onednn, fused
    )
    return TokenScores(tokens, logprobs, entropy[rows])


class _SlicedScores(torch.autograd.Function):
    """Goes through the vocabulary in slices, so that memory does not grow with their number.

    For logits z and `p = softmax(z)`: `logp = z[token] - logsumexp(z)` has the derivative
    `onehot(token) - p`, and the entropy `H = logsumexp(z) - sum(p z)` has `-p (log p + H)`.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        rows: Tensor,
        tokens: Tensor,
        transform: LogitTransform,
        options: LogprobOptions,
        keep: bool,
        onednn: bool,
        fused: bool,
    ) -> tuple[Tensor, Tensor, Tensor]:
        total = torch.full((len(hidden),), -torch.inf, device=hidden.device)
        mean_logit = torch.zeros_like(total)
        picked = torch.zeros(tokens.shape, device=hidden.device)
        top = (total.new_empty(len(hidden), 0), tokens.new_empty(len(hidden), 0))
        ctx.kept = {}
        ctx.weight = weight
        ctx.fused = fused and len(hidden) > 1
        summarise = compiled(_summarise) if ctx.fused else _summarise
        for vocab_slice in _slices(hidden, weight):
            raw = _raw_logits(hidden, weight, bias, vocab_slice, onednn)
            if keep and len(hidden) * vocab_slice.stop <= KEPT_LOGITS:
                ctx.kept[vocab_slice.start] = raw
            inside, columns = _within(tokens, vocab_slice)
            picked = torch.where(inside, transform(raw[rows[:, None], columns].float()), picked)
            slice_total, slice_mean = summarise(raw, transform, options.entropy)
            mean_logit = mean_logit.lerp(slice_mean, (slice_total - total).sigmoid())
            total = torch.logaddexp(total, slice_total)
            if options.top_k:
                top = _merge_top(*top, transform(raw.float()), vocab_slice.start, options.top_k)
        tokens, picked = torch.cat([tokens, top[1][rows]], 1), torch.cat([picked, top[0][rows]], 1)
        entropy = total - mean_logit if options.entropy else mean_logit
        ctx.save_for_backward(hidden, weight, bias, rows, tokens, total, mean_logit)
        ctx.transform, ctx.with_entropy, ctx.onednn = transform, options.entropy, onednn
        return tokens, picked - total[rows, None], entropy

    @staticmethod
    def backward(
        ctx: Any, _: Tensor, d_logprobs: Tensor, d_entropy: Tensor
    ) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, rows, tokens, total, mean_logit = ctx.saved_tensors
        d_total = torch.zeros_like(total).index_add_(0, rows, -d_logprobs.sum(1))
        d_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        # Added in place: returned, it would be a second vocabulary's worth until the pass ends.
        d_weight = dense_gradient(ctx.weight) if ctx.needs_input_grad[1] else None
        d_bias = torch.empty_like(bias) if ctx.needs_input_grad[2] else None
        differentiate = compiled(_differentiate) if ctx.fused else _differentiate
        entropy = (mean_logit, d_entropy) if ctx.with_entropy else None
        for vocab_slice in _slices(hidden, weight):
            raw = ctx.kept.pop(vocab_slice.start, None)
            if raw is None:
                raw = _raw_logits(hidden, weight, bias, vocab_slice, ctx.onednn)
            inside, columns = _within(tokens, vocab_slice)
            places = (rows[:, None] * raw.shape[1] + columns).flatten()
            d_picked = (d_logprobs * inside).flatten()
            d_raw = differentiate(raw, ctx.transform, total, d_total, entropy, places, d_picked)
            add_matmul(d_hidden, d_raw, weight[vocab_slice].to(hidden.dtype))
            if d_weight is not None:
                add_matmul(d_weight[vocab_slice], d_raw.T, hidden)
            if d_bias is not None:
                d_bias[vocab_slice] = d_raw.sum(0)
        return d_hidden.to(hidden.dtype), None, d_bias, *[None] * 7


def _summarise(raw: Tensor, transform: LogitTransform, entropy: bool) -> tuple[Tensor, Tensor]:
    """A slice's logsumexp and, for the entropy, its mean logit under its own softmax."""
    logits = transform(raw.float())
    total = logits.logsumexp(-1)
    if not entropy:
        return total, torch.zeros_like(total)
    return total, (logits - total[:, None]).exp_().mul_(logits).sum(-1)


def _differentiate(
    raw: Tensor,
    transform: LogitTransform,
    total: Tensor,
    d_total: Tensor,
    entropy: tuple[Tensor, Tensor] | None,
    places: Tensor,
    d_picked: Tensor,
) -> Tensor:
    """The gradient of a slice. `entropy` has each row's mean logit and its entropy's gradient."""
    logits = transform(raw.float())
    factor = d_total[:, None]
    if entropy is not None:  # log p + H is z - sum(p z).
        factor = factor - entropy[1][:, None] * (logits - entropy[0][:, None])
    d_logits = (logits - total[:, None]).exp_().mul_(factor)
    d_logits.view(-1).index_add_(0, places, d_picked)
    if transform != LogitTransform():
        d_logits *= transform.slope(logits)
    return d_logits.to(raw.dtype)


def _merge_top(
    best: Tensor, tokens: Tensor, logits: Tensor, start: int, k: int
) -> tuple[Tensor, Tensor]:
    """The k highest logits and their tokens, of those so far and a slice that begins at `start`."""
    new, columns = logits.topk(min(k, logits.shape[1]), sorted=False)
    both = torch.cat([best, new], 1)
    best, places = both.topk(min(k, both.shape[1]), sorted=False)
    return best, torch.cat([tokens, columns + start], 1).gather(1, places)


def _slices(hidden: Tensor, weight: Tensor) -> list[slice]:
    width = max(1, (CPU_SLICE if hidden.is_cpu else ACCELERATOR_SLICE) // len(hidden) // 64) * 64
    return [slice(at, min(at + width, len(weight))) for at in range(0, len(weight), width)]


def _raw_logits(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, vocab_slice: slice, onednn: bool
) -> Tensor:
    """Before the transform, in the precision of `hidden`."""
    shift = None if bias is None else bias[vocab_slice].to(hidden.dtype)
    return matmul(hidden, weight[vocab_slice].to(hidden.dtype), shift, onednn=onednn)


def _within(tokens: Tensor, vocab_slice: slice) -> tuple[Tensor, Tensor]:
    """Which tokens are in the slice, and a column of it for each, without asking the device."""
    columns = tokens - vocab_slice.start
    width = vocab_slice.stop - vocab_slice.start
    return (columns >= 0) & (columns < width), columns.clamp(0, width - 1)
