"""Copies the products of each decode step to where the update finds them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from torch import Tensor

from ramet.inference.base import Sample
from ramet.inference.projections import Projection
from ramet.inference.scheduler import PromptGroup
from ramet.models.linear import KeptGroup, KeptProducts
from ramet.types import Tokens

FEWEST_TOKENS = 128
"""For a smaller group, the copying would cost more than it saves."""


@dataclass(slots=True)
class _Buffers:
    tensors: list[Tensor]
    """One for each projection."""
    used: int = 0
    rows: dict[int, dict[int, int]] = field(default_factory=dict)
    """For a request, the row of the token that predicts each of its positions."""


class Recorder:
    """Keeps decoding's products. Groups get room in the order of their start, while it lasts."""

    def __init__(self, kept: KeptProducts, projections: Sequence[Projection], budget: int) -> None:
        self._kept, self._projections = kept, projections
        token_bytes = sum(p.starts[-1] * p.weight.itemsize for p in projections)
        self._tokens = budget // token_bytes if projections else 0
        self._buffers: dict[Tokens, _Buffers] = {}

    @contextmanager
    def recording(self, groups: Sequence[PromptGroup]) -> Iterator[None]:
        """Around a decode step of these groups."""
        if self._tokens < FEWEST_TOKENS:
            yield
            return
        for projection in self._projections:
            projection.records = True
        try:
            yield
            self._copy(groups)
        finally:
            for projection in self._projections:
                projection.records, projection.result = False, None

    def _copy(self, groups: Sequence[PromptGroup]) -> None:
        start = 0
        for group in groups:
            buffers = self._buffers.get(group.prompt) or self._new_buffers(group)
            if buffers is not None and buffers.used + len(group.rows) <= len(buffers.tensors[0]):
                count = len(group.rows)
                for tensor, projection in zip(buffers.tensors, self._projections, strict=True):
                    assert projection.result is not None
                    tensor[buffers.used : buffers.used + count] = projection.result[
                        start : start + count
                    ]
                for place, row in enumerate(group.rows, buffers.used):
                    for sample in row.samples:
                        buffers.rows.setdefault(sample.id, {})[row.written] = place
                buffers.used += count
            start += len(group.rows)

    def finish(self, sample: Sample) -> None:
        if sample.prompt in self._buffers:
            rows = self._buffers[sample.prompt].rows.pop(sample.id, {})
            self._kept.groups[sample.prompt].rows[(*sample.params.history, *sample.tokens)] = rows

    def let_go(self) -> None:
        """From now on only the policy holds the results, and can free them as it uses them."""
        self._buffers.clear()

    def _new_buffers(self, group: PromptGroup) -> _Buffers | None:
        samples = [sample for row in group.rows for sample in row.samples]
        if not samples[0].params.for_training or group.prompt in self._kept.groups:
            return None
        held = sum(len(next(iter(own.results.values()))) for own in self._kept.groups.values())
        wanted = sum(own.params.max_tokens + own.params.later_sampled for own in samples)
        size = min(wanted, self._tokens - held)
        if size < FEWEST_TOKENS:
            return None
        tensors = [p.weight.new_empty(size, len(p.weight)) for p in self._projections]
        results: dict[int, Tensor] = {}
        for projection, tensor in zip(self._projections, tensors, strict=True):
            parts = tensor.tensor_split(projection.starts[1:-1], 1)
            addresses = map(self._kept.address, projection.source_weights())
            results |= dict(zip(addresses, parts, strict=True))
        self._kept.groups[group.prompt] = KeptGroup(results)
        self._buffers[group.prompt] = _Buffers(tensors)
        return self._buffers[group.prompt]
