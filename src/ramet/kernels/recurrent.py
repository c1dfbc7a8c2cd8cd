"""A linear recurrence, over the segments of a tree and for one token a row.

Gated DeltaNet and Mamba-2 are one recurrence. Each head has a state S of [value_dim, key_dim]:

    S = exp(log_decay) * S
    S = S + outer(update, key)
    output = S @ query

Mamba-2's update is the value. DeltaNet's is `beta * (value - S @ key)`.
"""

from collections.abc import Iterator
from itertools import accumulate, groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ramet.kernels.compiled import compiled, custom_op
from ramet.kernels.cpu import fastest_fp32

LARGE_STATE = 2**15
"""From so many numbers in a row's state, a CPU loops over seats faster than it copies them."""
LOG_NEGLIGIBLE = -30.0
"""A smaller decay counts as 0. Its products would be denormal numbers, which a CPU is slow on."""


class ScanInputs(NamedTuple):
    """Each is [tokens, heads, ...]. Query and key may have fewer heads."""

    query: Tensor
    key: Tensor
    value: Tensor
    log_decay: Tensor
    beta: Tensor | None = None
    """None for Mamba-2."""

    def tensors(self) -> list[Tensor]:
        return [tensor for tensor in self if tensor is not None]

    def ungrouped(self) -> "ScanInputs":
        """With a query and a key for each head of the values."""
        repeats = self.value.shape[1] // self.key.shape[1]
        query, key = (x[:, :, None].expand(-1, -1, repeats, -1).flatten(1, 2) for x in self[:2])
        return self._replace(query=query, key=key)


class Segments(NamedTuple):
    """Runs of a tree's tokens, in levels. Each continues a segment of the level before."""

    tokens: Tensor
    """Those of every segment. For torch's kernel, each is padded to its level's longest."""
    places: Tensor
    """Where in `tokens` each token of the tree is."""
    sources: Tensor
    """For each segment, its parent's index in the level before."""
    lengths: Tensor
    table: Tensor
    """[segments, 2]: the level and the length of each. It stays on the host."""


def step(inputs: ScanInputs, states: Tensor, alias: Tensor, seats: Tensor) -> Tensor:
    """Reads one token for each of these seats, whose states change in place.

    `alias` is another tensor on the memory of `states`. The compiler would copy what it both reads
    and writes by index, and with two tensors it makes a single pass.
    """
    if torch.compiler.is_compiling():
        return _compiled_step(inputs.tensors(), states, alias, seats)
    if states.is_cpu and states[0].numel() >= LARGE_STATE:
        return _step_by_runs(inputs, states, seats)
    return _step_by_index(inputs, states, alias, seats)


@custom_op(lambda inputs, *_: inputs[2].new_empty(inputs[2].shape), mutates=("states",))
def _compiled_step(inputs: list[Tensor], states: Tensor, alias: Tensor, seats: Tensor) -> Tensor:
    """Compiled apart from its layer, in which the write would be put off to a second pass."""
    output: Tensor = compiled(_step_of_fixed_size)(ScanInputs(*inputs), states, alias, seats)
    return output.contiguous()


def _step_of_fixed_size(inputs: ScanInputs, states: Tensor, alias: Tensor, seats: Tensor) -> Tensor:
    """The compiler joins the loops over a state only if it knows their lengths."""
    for tensor in (states, alias):
        for dim in (1, 2, 3):
            torch._dynamo.mark_static(tensor, dim)
    return _step_by_index(inputs, states, alias, seats)


def _step_by_index(inputs: ScanInputs, states: Tensor, alias: Tensor, seats: Tensor) -> Tensor:
    inputs = inputs.ungrouped()
    state, decay = alias[seats], inputs.log_decay.exp()[..., None]
    by_query, by_key = (decay * (state * x[:, :, None]).sum(-1) for x in inputs[:2])
    update, output = _update_and_output(inputs, by_query, by_key)
    # The write must depend on every read, for nothing else keeps the compiler to that order.
    update = torch.where(by_query.isnan(), by_query, update)
    states[seats] = decay[..., None] * state + update[..., None] * inputs.key[:, :, None]
    return output


def _step_by_runs(inputs: ScanInputs, states: Tensor, seats: Tensor) -> Tensor:
    """Changes each run of neighbouring seats where it lies, with no copy."""
    seats, order = seats.sort()
    tensors = [tensor[order] for tensor in inputs.ungrouped().tensors()]
    runs = [list(run) for _, run in groupby(enumerate(seats.tolist()), lambda x: x[1] - x[0])]
    outputs = []
    for run in runs:
        row, seat = run[0]
        part = ScanInputs(*(tensor[row : row + len(run)] for tensor in tensors))
        state = states[seat : seat + len(run)].mul_(part.log_decay.exp()[..., None, None])
        by_query, by_key = (torch.stack(part[:2], 2).float() @ state.mT).unbind(2)
        update, output = _update_and_output(part, by_query, by_key)
        state.addcmul_(update[..., None], part.key.float()[:, :, None])
        outputs.append(output)
    return torch.cat(outputs)[order.argsort()]


def _update_and_output(
    inputs: ScanInputs, by_query: Tensor, by_key: Tensor
) -> tuple[Tensor, Tensor]:
    """From the products of the decayed state with the query and with the key."""
    update = inputs.value.float()
    if inputs.beta is not None:
        update = inputs.beta[..., None] * (update - by_key)
    overlap = (inputs.query.float() * inputs.key).sum(-1, keepdim=True)
    return update, (by_query + overlap * update).to(inputs.value.dtype)


def tree_scan(inputs: ScanInputs, segments: Segments, kernel: str) -> Tensor:
    """The output at each token of a tree. `kernel` is torch or fla."""
    apply: Any = _TreeScan.apply
    output: Tensor = apply(list(segments), kernel, *inputs.tensors())
    return output


class _TreeScan(torch.autograd.Function):
    """One operation to the compiler, since every tree has other levels.

    It saves only its inputs, which are a fraction of what the levels would save, and runs again.
    """

    @staticmethod
    def forward(ctx: Any, segments: list[Tensor], kernel: str, *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*inputs)
        ctx.segments, ctx.kernel = segments, kernel
        return _tree_scan([tensor.detach() for tensor in inputs], segments, kernel)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs = [tensor.detach() for tensor in ctx.saved_tensors]
        return None, None, *_tree_scan_backward(gradient, inputs, ctx.segments, ctx.kernel)


def _outputs(inputs: list[Tensor], segments: Segments, kernel: str) -> Tensor:
    outputs = [output for output, _ in scan_levels(ScanInputs(*inputs), segments, kernel)]
    return torch.cat(outputs).index_select(0, segments.places)


@custom_op(lambda inputs, *_: inputs[2].new_empty(inputs[2].shape))
def _tree_scan(inputs: list[Tensor], segments: list[Tensor], kernel: str) -> Tensor:
    return _outputs(inputs, Segments(*segments), kernel)


@custom_op(lambda _, inputs, *__: [tensor.new_empty(tensor.shape) for tensor in inputs])
def _tree_scan_backward(
    gradient: Tensor, inputs: list[Tensor], segments: list[Tensor], kernel: str
) -> list[Tensor]:
    # Inside an operation autograd is switched off, and `enable_grad` alone does not undo that.
    with torch.inference_mode(False), torch.enable_grad(), fastest_fp32():
        leaves = [tensor.detach().requires_grad_() for tensor in inputs]
        outputs = _outputs(leaves, Segments(*segments), kernel)
        return [part.contiguous() for part in torch.autograd.grad(outputs, leaves, gradient)]


def scan_levels(
    inputs: ScanInputs, segments: Segments, kernel: str, *, keeps_last: bool = False
) -> Iterator[tuple[Tensor, Tensor | None]]:
    """Each level's outputs and last states. The last level has states only with `keeps_last`."""
    by_level = groupby(segments.table.tolist(), lambda row: row[0])
    levels = [[length for _, length in rows] for _, rows in by_level]
    counts = [len(level) for level in levels]
    sizes = [sum(level) if kernel == "fla" else len(level) * max(level) for level in levels]
    parts = [x.index_select(0, segments.tokens).split_with_sizes(sizes) for x in inputs.tensors()]
    indices = [x.split_with_sizes(counts) for x in (segments.sources, segments.lengths)]
    state: Tensor | None = None
    for level, sources, lengths, *tensors in zip(levels, *indices, *parts, strict=True):
        part, keeps_state = ScanInputs(*tensors).ungrouped(), keeps_last or level is not levels[-1]
        state = None if state is None else state.index_select(0, sources)
        with torch.autocast(lengths.device.type, enabled=False), fastest_fp32():
            if kernel == "fla":
                output, state = _scan_varlen(part, level, state, keeps_state)
            else:
                is_real = torch.arange(max(level), device=lengths.device) < lengths[:, None]
                output, state = _scan_padded(part, is_real, state, keeps_state)
        yield output, state


def _scan_padded(
    inputs: ScanInputs, is_real: Tensor, state: Tensor | None, keeps_state: bool
) -> tuple[Tensor, Tensor | None]:
    """Reads short rows, padded on the right, by matmuls that are quadratic in their length."""

    def by_head(tensor: Tensor) -> Tensor:
        rows = tensor.view(*is_real.shape, *tensor.shape[1:]).transpose(1, 2)
        return rows.contiguous().float()

    query, key, update = by_head(inputs.query), by_head(inputs.key), by_head(inputs.value)
    is_real_by_head = is_real[:, None]
    so_far = (by_head(inputs.log_decay) * is_real_by_head).cumsum(-1)
    since_start = _decay(so_far)[..., None]
    # Masked before `exp` too, or what lies above the diagonal would overflow.
    between = _decay((so_far[..., :, None] - so_far[..., None, :]).tril()).tril()
    if inputs.beta is not None:
        # A token's update depends on those before it, which makes a triangular system.
        beta = by_head(inputs.beta)
        system = beta[..., None] * between * (key @ key.mT)
        solved = torch.linalg.solve_triangular(
            system, torch.diag_embed(beta), upper=False, unitriangular=True
        )
        if state is not None:
            update = update.addcmul(since_start, key @ state.mT, value=-1)
        update = solved @ update
    output = (between * (query @ key.mT)) @ update
    if state is not None:
        output = output.addcmul(since_start, query @ state.mT)
    output = output.transpose(1, 2).flatten(0, 1).to(inputs.value.dtype)
    if not keeps_state:
        return output, None
    added = (update * (between[..., -1, :] * is_real_by_head)[..., None]).mT @ key
    return output, added if state is None else added.addcmul(since_start[..., -1:, :], state)


def _decay(log_decay: Tensor) -> Tensor:
    return torch.threshold(log_decay, LOG_NEGLIGIBLE, -torch.inf).exp()


def _scan_varlen(
    inputs: ScanInputs, lengths: list[int], state: Tensor | None, keeps_state: bool
) -> tuple[Tensor, Tensor | None]:
    """Reads sequences of any lengths, which follow one another, by flash-linear-attention."""
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule
    from fla.ops.simple_gla import chunk_simple_gla

    starts = torch.tensor([0, *accumulate(lengths)])
    query, key, value = inputs.query[None], inputs.key[None], inputs.value[None]
    options = {
        "g": inputs.log_decay[None],
        "scale": 1.0,
        "initial_state": None if state is None else state.mT.contiguous(),
        "output_final_state": keeps_state,
        "cu_seqlens": starts.to(value.device, non_blocking=True),
        "cu_seqlens_cpu": starts,
    }
    if inputs.beta is None:
        output, last = chunk_simple_gla(query, key, value, **options)
    else:
        output, last = chunk_gated_delta_rule(query, key, value, beta=inputs.beta[None], **options)
    return output[0], last.mT if keeps_state else None
