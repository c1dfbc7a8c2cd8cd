"""Runs the scheduler's steps on the device. Decoding is one function of tensors of fixed shape."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ramet.inference.base import Distribution
from ramet.inference.block_manager import blocks_for, slot
from ramet.inference.projections import generation_model
from ramet.inference.sampler import SampledTokens, read_sampled, sample
from ramet.inference.scheduler import ROW_SAMPLES, NewToken, Prefill, PromptGroup
from ramet.kernels import paged
from ramet.kernels.attention import Layer
from ramet.kernels.compiled import compiled
from ramet.kernels.paged import BLOCK_SIZE, BlockTables
from ramet.models.attention import AttentionBackend, Tree, tree_backend
from ramet.models.packing import Inputs, split_trees
from ramet.models.policy import Policy

MAX_SHARING_ROWS = 16
"""The most rows that read a prompt's keys together. More would leave a GPU too few programs."""
EXTENSION_ROWS = 256
"""The most tokens of observations that are read in one pass."""

Work = Callable[[], object]
Capture = Callable[[Work], Work]
"""Records work on fixed buffers, and returns what replays it."""


class DecodeInputs(NamedTuple):
    """One new token for each row of a bucket. A row of padding writes to block 0."""

    tokens: Tensor
    positions: Tensor
    slots: Tensor
    uniforms: Tensor
    """[rows, ROW_SAMPLES]: a uniform number for each sample of the row."""
    tables: BlockTables

    def tensors(self) -> list[Tensor]:
        return [self.tokens, self.positions, self.slots, self.uniforms, *self.tables]

    def copy_to(self, device: torch.device) -> "DecodeInputs":
        tokens, positions, slots, uniforms, *tables = (
            x.to(device, copy=True, memory_format=torch.contiguous_format) for x in self.tensors()
        )
        return DecodeInputs(tokens, positions, slots, uniforms, BlockTables(*tables))


@dataclass(slots=True)
class Bucket:
    """The buffers of one shape of the decode step, and its graph once that is captured."""

    inputs: DecodeInputs
    sampled: Tensor
    replay: Work | None = None


@dataclass(slots=True)
class DecodeBackend:
    """Each call of attention takes the next cache, stores the new keys in it and attends to it."""

    caches: list[Tensor]
    slots: Tensor
    tables: BlockTables
    kernel: str

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        cache = self.caches.pop(0)
        paged.store(cache, self.slots, key, value)
        return paged.paged_attention(layer, query, cache, self.tables, self.kernel)

    def for_compiled_layer(self) -> "DecodeBackend | None":
        return DecodeBackend([self.caches.pop(0)], self.slots, self.tables, self.kernel)


class ExtensionBackend(DecodeBackend):
    """Reads observations with decoding's kernel, in a row for each token."""

    def for_compiled_layer(self) -> None:
        """Every pass has another number of rows."""


@dataclass(slots=True)
class PrefillBackend:
    """Attends within a tree of prompts, and stores the keys of its tokens `kept` in `slots`."""

    caches: list[Tensor]
    slots: Tensor
    kept: Tensor
    tree: AttentionBackend

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        paged.store(self.caches.pop(0), self.slots, key[self.kept], value[self.kept])
        return self.tree.attend(layer, query, key, value)

    def for_compiled_layer(self) -> None:
        """Prefills are too few to repay compiling."""


class CudaGraphs:
    """Captures work as CUDA graphs, which share one pool of memory."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()

    def __call__(self, work: Work) -> Work:
        graph = torch.cuda.CUDAGraph()
        # Thread-local, or NCCL's own thread would break the capture.
        with torch.cuda.graph(graph, self._pool, capture_error_mode="thread_local"):
            work()
        return graph.replay


class ModelRunner:
    """Owns the KV cache and the buckets. Weights change in place, so graphs outlive an update."""

    def __init__(self, policy: Policy, pack_tokens: int) -> None:
        self.model, self.projections = generation_model(policy)
        self.model.set_compiled(False)
        self.device, self.dtype, self._pack_tokens = policy.device, policy.dtype, pack_tokens
        self.graphs: Callable[[], Capture] | None = None
        """Makes what captures the decode step, if it is captured."""
        self.caches: list[Tensor] = []
        self._buckets: dict[tuple[int, Distribution], Bucket] = {}
        self._capture: Capture | None = None
        self._widths: tuple[int, ...] = (2, 2)
        """How many blocks the tables have room for: those of the prompts, and of the suffixes."""

    @property
    def block_bytes(self) -> int:
        return BLOCK_SIZE * self.model.kv_elements_per_token * self.dtype.itemsize

    def allocate(self, num_blocks: int) -> None:
        self.free()
        for shape in self.model.attention:
            sizes = num_blocks + 1, shape.num_kv_heads, shape.head_dim
            self.caches.append(paged.new_cache(*sizes, self.dtype, self.device))

    def free(self) -> None:
        """Frees the cache, and with it the graphs, which hold its address."""
        self._drop_buckets()
        self.caches = []

    def fit_tables(self, prompt_tokens: int, suffix_tokens: int) -> None:
        """Makes the block tables wide enough for such a request. They at least double."""
        needed = [_next_power_of_two(blocks_for(n)) for n in (prompt_tokens, suffix_tokens)]
        if (widths := tuple(map(max, needed, self._widths))) != self._widths:
            self._widths = widths
            self._drop_buckets()

    def prefill(self, prefills: Sequence[Prefill]) -> None:
        for members in split_trees([prefill.tokens for prefill in prefills], self._pack_tokens):
            tree = Tree([prefills[i].tokens for i in members])
            slots, kept = [], []
            for member, path in zip(members, tree.paths, strict=True):
                slots += prefills[member].slots
                kept += path[-len(prefills[member].slots) :]
            indices = torch.tensor([slots, kept], device=self.device)
            within = tree_backend(tree, self.device, self.model.kernels.packs)
            backend = PrefillBackend(list(self.caches), indices[0], indices[1], within)
            self.model.hidden(Inputs.of_tree(tree, backend, self.device))

    def extend(self, unread: Sequence[NewToken]) -> None:
        """Reads tokens after keys that are in the cache, with the kernel of decoding.

        A layer stores the keys of all the rows before any attends, and each row's length hides the
        keys that come after its token.
        """
        for first in range(0, len(unread), EXTENSION_ROWS):
            chunk = unread[first : first + EXTENSION_ROWS]
            inputs = self._host_inputs(chunk, len(chunk)).copy_to(self.device)
            self._hidden(inputs, ExtensionBackend)

    def copy_blocks(self, copies: Sequence[tuple[int, int]]) -> None:
        sources, targets = torch.tensor(copies, device=self.device).T
        for cache in self.caches:
            cache.index_copy_(0, targets, cache.index_select(0, sources))

    def step(self, groups: Sequence[PromptGroup]) -> SampledTokens:
        """The next tokens of the groups' rows, in their order."""
        rows = ((group, row) for group in groups for row in group.rows)
        newest = [(group, row, row.num_cached_tokens, row.last_token) for group, row in rows]
        batch_size = bucket_size(len(newest), self.device)
        distribution = groups[0].rows[0].samples[0].params.distribution
        inputs = self._host_inputs(newest, batch_size)
        uniforms = inputs.uniforms.numpy()
        for index, (_, row, _, _) in enumerate(newest):
            for column, request in enumerate(row.samples):
                uniforms[index, column] = request.next_uniform()
        if (key := (batch_size, distribution)) not in self._buckets:
            sampled = torch.empty(batch_size, 2 * ROW_SAMPLES + 1, device=self.device)
            self._buckets[key] = Bucket(inputs.copy_to(self.device), sampled)
        bucket = self._buckets[key]
        for buffer, values in zip(bucket.inputs.tensors(), inputs.tensors(), strict=True):
            buffer.copy_(values)
        if bucket.replay is not None:
            bucket.replay()
        else:
            # A first run also compiles and loads the kernels, which cannot be done in a capture.
            work = partial(self._decode_into, bucket, distribution)
            work()
            if self.graphs is not None:
                self._capture = self._capture or self.graphs()
                bucket.replay = self._capture(work)
        return read_sampled(bucket.sampled[: len(newest)])

    def decode(self, inputs: DecodeInputs, distribution: Distribution) -> Tensor:
        """The decode step, from tokens to sampled tokens. It reads no value on the host."""
        logits = self.model.logits(self._hidden(inputs, DecodeBackend))
        choose = compiled(sample) if self.model.compiled else sample
        return choose(logits, inputs.uniforms, distribution)

    def _hidden(self, inputs: DecodeInputs, kind: type[DecodeBackend]) -> Tensor:
        backend = kind(list(self.caches), inputs.slots, inputs.tables, self.model.kernels.paged)
        return self.model.hidden(Inputs(inputs.tokens[None], inputs.positions[None], backend))

    def _host_inputs(self, new: Sequence[NewToken], batch_size: int) -> DecodeInputs:
        """A row for each token, and then padding. Neighbours with one prompt read it together.

        They are written through numpy, which takes small pieces much faster than torch does.
        """
        prompt_blocks, suffix_blocks = (np.zeros((batch_size, n), np.int32) for n in self._widths)
        table: list[tuple[int, int, int, int, int]] = []
        for _, neighbours in groupby(new, lambda token: id(token[0])):
            run = list(neighbours)
            for index, (group, row, place, token) in enumerate(run):
                sharing = 0 if index % MAX_SHARING_ROWS else min(MAX_SHARING_ROWS, len(run) - index)
                if sharing:
                    prompt_blocks[len(table), : len(group.blocks)] = group.blocks
                suffix_blocks[len(table), : len(row.blocks)] = row.blocks
                shared = len(group.prompt) - 1
                table.append((token, slot(row.blocks, place), shared, sharing, place + 1))
        table += [(table[0][0], 0, 0, 1, 1)] * (batch_size - len(table))
        columns = torch.from_numpy(np.array(table, np.int32)).T
        tokens, slots, prompt_lengths, num_sharing, suffix_lengths = columns
        prompts, suffixes = torch.from_numpy(prompt_blocks), torch.from_numpy(suffix_blocks)
        tables = BlockTables(prompts, prompt_lengths, num_sharing, suffixes, suffix_lengths)
        positions = prompt_lengths + suffix_lengths - 1
        uniforms = torch.zeros(batch_size, ROW_SAMPLES, dtype=torch.float32, device="cpu")
        return DecodeInputs(tokens.long(), positions.long(), slots.long(), uniforms, tables)

    def _decode_into(self, bucket: Bucket, distribution: Distribution) -> None:
        bucket.sampled.copy_(self.decode(bucket.inputs, distribution))

    def _drop_buckets(self) -> None:
        self._buckets.clear()
        self._capture = None  # A pool cannot be used again once its last graph is gone.


def bucket_size(rows: int, device: torch.device) -> int:
    """The rows of a step, with its padding. Never 1, for which torch would compile again."""
    if rows <= 8:
        return max(2, _next_power_of_two(rows))
    # A CPU pays for each row. A GPU pays for each graph, and little for rows up to a tile's worth.
    multiple = 8 if device.type == "cpu" else 16 if rows <= 64 else 64
    return rows + -rows % multiple


def _next_power_of_two(number: int) -> int:
    return 1 << (number - 1).bit_length()
