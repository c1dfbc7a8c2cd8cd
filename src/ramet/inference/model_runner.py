"""Runs the scheduler's steps on the device. Decoding is one function of tensors of fixed shape."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from ramet.inference.base import Distribution, Limits
from ramet.inference.projections import generation_model
from ramet.inference.sampler import sample
from ramet.inference.scheduler import ROW_SAMPLES, NewToken, Prefill, Row, Schedule
from ramet.inference.states import EMPTY_SEAT, FIRST_SEAT, RecurrentStates
from ramet.inference.tables import DecodeInputs, SeatTables, next_power_of_two, step_message
from ramet.inference.windows import Ring, ring_for
from ramet.kernels import paged
from ramet.kernels.attention import Layer
from ramet.kernels.compiled import compiled
from ramet.kernels.paged import BLOCK_SIZE, BlockTables
from ramet.models.attention import AttentionBackend, Tree, tree_backend
from ramet.models.device import Download, pinned, upload
from ramet.models.packing import Inputs, split_trees
from ramet.models.policy import Policy

EXTENSION_ROWS = 256
"""The most tokens of observations that are read in one pass."""

Work = Callable[[], object]
Capture = Callable[[Work], Work]
"""Records work on fixed buffers, and returns what replays it."""


@dataclass(slots=True)
class Bucket:
    """The buffers of one shape of the decode step, and its graph once that is captured."""

    message: Tensor
    """What `step_message` makes."""
    sampled: Tensor
    replay: Work | None = None


@dataclass(slots=True)
class DecodeBackend:
    """Each call of attention takes the next cache, stores the new keys in it and attends to it."""

    layers: list[tuple[Tensor, Tensor, BlockTables]]
    """Each one's cache, the slots of the new keys, and the tables."""
    kernel: str

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        cache, slots, tables = self.layers.pop(0)
        paged.store(cache, slots, key, value)
        return paged.paged_attention(layer, query, cache, tables, self.kernel)

    def for_compiled_layer(self) -> "DecodeBackend | None":
        return DecodeBackend([self.layers.pop(0)], self.kernel)


class ExtensionBackend(DecodeBackend):
    """Reads observations with decoding's kernel, in a row for each token."""

    def for_compiled_layer(self) -> None:
        """Every pass has another number of rows."""


@dataclass(slots=True)
class PrefillBackend:
    """Attends within a tree of prompts, and stores the keys of some of its tokens."""

    layers: list[tuple[Tensor, Tensor]]
    """Each one's cache, and [2, tokens]: slots, and the tokens whose keys go there."""
    tree: AttentionBackend

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        cache, (slots, kept) = self.layers.pop(0)
        paged.store(cache, slots, key[kept], value[kept])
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
    """Owns the cache and the buckets. Weights change in place, so graphs outlive an update."""

    def __init__(self, policy: Policy, limits: Limits) -> None:
        self.model, self.projections = generation_model(policy)
        self.model.set_compiled(False)
        self.device, self.dtype, self._pack_tokens = policy.device, policy.dtype, limits.pack_tokens
        self.tables = SeatTables(limits.max_rows, self.device)
        self._kernel = policy.kernels.paged
        self.cache_dtype = torch.float32 if self._kernel == "sparse" else self.dtype
        if limits.fp8_cache:
            self.cache_dtype = paged.FP8
            self._kernel = "torch" if self._kernel == "sparse" else self._kernel
        self.graphs: Callable[[], Capture] | None = None
        """Makes what captures the decode step, if it is captured."""
        self.caches: list[Tensor] = []
        self.rings: list[Ring | None] = [None] * len(policy.attention)
        """For each cache, its ring, unless it has the scheduler's blocks."""
        self.states = None if policy.mixers is None else RecurrentStates(policy.mixers, self.device)
        self._buckets: dict[tuple[int, Distribution], Bucket] = {}
        self._capture: Capture | None = None
        self._layout: list[tuple[int, torch.Size]] = []
        """Where the cache was when the buckets were made."""

    @property
    def block_bytes(self) -> int:
        return sum(nbytes for ring, nbytes in self._layers_block_bytes() if ring is None)

    @property
    def seat_bytes(self) -> int:
        """What a row takes beside its blocks: its rings and its recurrent states."""
        rings = sum(ring.num_blocks * nbytes for ring, nbytes in self._layers_block_bytes() if ring)
        return rings + (0 if self.states is None else self.states.seat_bytes)

    def choose_rings(self, suffix_tokens: int) -> None:
        """For the next cache, which is for suffixes up to this length."""
        self.rings = [ring_for(shape.window, suffix_tokens) for shape in self.model.attention]

    def cache_bytes(self, num_blocks: int, num_seats: int) -> int:
        """With those that no request gets, such as the padding's."""
        return (1 + num_blocks) * self.block_bytes + (FIRST_SEAT + num_seats) * self.seat_bytes

    def allocate(self, num_blocks: int, num_seats: int) -> None:
        """Graphs hold the cache's addresses, so they are kept only if it is where it was before."""
        self.free()
        for shape, ring in zip(self.model.attention, self.rings, strict=True):
            cache_blocks = (FIRST_SEAT + num_seats) * ring.num_blocks if ring else 1 + num_blocks
            sizes = cache_blocks, shape.num_kv_heads, shape.head_dim
            self.caches.append(paged.new_cache(*sizes, self.cache_dtype, self.device))
        if self.states is not None:
            self.states.allocate(num_seats)
        layout = [(tensor.data_ptr(), tensor.shape) for tensor in self._tensors()]
        if layout != self._layout:
            self._layout = layout
            self.drop_graphs()

    def free(self) -> None:
        """Frees the cache. Torch would keep its memory in pieces that only the cache can fill."""
        tensors, self.caches = self._tensors(), []
        if self.states is not None:
            self.states.free()
        if tensors and self.device.type == "cuda":
            for tensor in tensors:  # An exception's frames may still hold them.
                tensor.untyped_storage().resize_(0)
            torch.cuda.empty_cache()

    def drop_graphs(self) -> None:
        self._buckets.clear()
        self._capture = None  # A pool cannot be used again once its last graph is gone.

    def fit_tables(self, prompt_tokens: int, suffix_tokens: int) -> None:
        if self.tables.widen(prompt_tokens, suffix_tokens):
            self.drop_graphs()

    @torch.inference_mode()
    def run(self, schedule: Schedule) -> Download:
        """Starts a step, and does not wait for it. Its result is that of `sample` for its rows."""
        if schedule.forks:
            self.copy_seats(schedule.forks)
        if schedule.copies:
            self.copy_blocks(schedule.copies)
        if schedule.prefills:
            self.prefill(schedule.prefills)
        if schedule.new_rows:
            self.seat(schedule.new_rows)
        if schedule.extensions:
            self.extend(schedule.extensions)
        return Download(self.step(schedule.rows))

    def prefill(self, prefills: Sequence[Prefill]) -> None:
        if self.states is not None and (empty := [p.seat for p in prefills if not p.tokens]):
            self.states.copy([(EMPTY_SEAT, seat) for seat in empty])
        prefills = [prefill for prefill in prefills if prefill.tokens]
        for members in split_trees([prefill.tokens for prefill in prefills], self._pack_tokens):
            self._prefill_tree([prefills[member] for member in members])

    def seat(self, rows: Sequence[Row]) -> None:
        self.tables.seat(rows)
        if (vision := self.model.vision) and vision.has_axes:
            contexts = (row.group.prompt + row.samples[0].params.history for row in rows)
            shifts = [vision.position_shift(self.model.model, context) for context in contexts]
            seats, sent = upload(torch.tensor([[row.seat for row in rows], shifts]), self.device)
            self.tables.position_shifts[seats] = sent.int()

    def extend(self, unread: Sequence[NewToken]) -> None:
        """Reads tokens after keys that are in the cache, with the kernel of decoding.

        A layer stores the keys of all the rows before any attends, and each row's length hides the
        keys that come after its token.
        """
        for first in range(0, len(unread), EXTENSION_ROWS):
            inputs = self.tables.extension_inputs(unread[first : first + EXTENSION_ROWS])
            self._hidden(inputs, ExtensionBackend)

    def copy_blocks(self, copies: Sequence[tuple[int, int]], ring: Ring | None = None) -> None:
        """In the caches that have this ring, or by default in those that have none."""
        sources, targets = upload(torch.tensor(copies), self.device).T
        for cache, its_ring in zip(self.caches, self.rings, strict=True):
            if its_ring == ring:
                raw = cache.view(torch.uint8) if cache.dtype == paged.FP8 else cache
                raw.index_copy_(0, targets, raw.index_select(0, sources))

    def copy_seats(self, forks: list[tuple[int, int]]) -> None:
        for ring in filter(None, set(self.rings)):
            self.copy_blocks(ring.copies(forks), ring)
        if self.states is not None:
            self.states.copy(forks)

    def step(self, rows: Sequence[Row]) -> Tensor:
        """Samples the rows' next tokens, into a buffer that the next step may write to."""
        batch_size = bucket_size(len(rows), self.device)
        key = batch_size, rows[0].samples[0].params.distribution
        if key not in self._buckets:
            self._buckets[key] = self._new_bucket(*key)
        bucket = self._buckets[key]
        message = pinned(step_message(rows, batch_size), self.device)
        bucket.message.copy_(message, non_blocking=bucket.message.is_cuda)
        if bucket.replay is None:
            self._decode_into(bucket, key[1])
        else:
            bucket.replay()
        return bucket.sampled[: len(rows)]

    def decode(self, inputs: DecodeInputs, distribution: Distribution) -> Tensor:
        """The decode step, from tokens to sampled tokens. It reads no value on the host."""
        logits = self.model.logits(self._hidden(inputs, DecodeBackend))
        # On a CPU, torch's own softmax is faster than the compiler's.
        choose = compiled(sample) if self.model.compiled and not logits.is_cpu else sample
        return choose(logits, inputs.uniforms, distribution)

    def _hidden(self, inputs: DecodeInputs, kind: type[DecodeBackend]) -> Tensor:
        places = {
            ring: ring.for_decode(inputs.seats, inputs.positions)
            for ring in filter(None, set(self.rings))
        }
        layers = [
            (cache, *(places[ring] if ring else (inputs.slots, inputs.tables)))
            for cache, ring in zip(self.caches, self.rings, strict=True)
        ]
        backend = kind(layers, self._kernel)
        mixer = None if self.states is None else self.states.for_decode(inputs.seats)
        positions = inputs.positions
        if self.model.vision and self.model.vision.has_axes:
            positions = positions + self.tables.position_shifts[inputs.seats]
        return self.model.hidden(Inputs(inputs.tokens[None], positions[None], backend, mixer))

    def _prefill_tree(self, prefills: Sequence[Prefill]) -> None:
        tree = Tree([prefill.tokens for prefill in prefills])
        pairs = list(zip(prefills, tree.paths, strict=True))

        def places(ring: Ring | None) -> Tensor:
            slots, kept = [], []
            for prefill, path in pairs:
                written = ring.prefill_slots(prefill.seat, len(path)) if ring else prefill.slots
                slots += written
                kept += path[len(path) - len(written) :]
            return upload(torch.tensor([slots, kept], dtype=torch.long), self.device)

        by_ring = {ring: places(ring) for ring in set(self.rings)}
        layers = [(c, by_ring[ring]) for c, ring in zip(self.caches, self.rings, strict=True)]
        within = tree_backend(tree, self.device, self.model.kernels.packs, self.model.both_ways)
        backend = PrefillBackend(layers, within)
        ends = {prefill.seat: path[-1] for prefill, path in pairs}
        mixer = None if self.states is None else self.states.for_prefill(tree.positions, ends)
        self.model.hidden(Inputs.of_tree(tree, backend, self.device, mixer))

    def _layers_block_bytes(self) -> list[tuple[Ring | None, int]]:
        head_bytes = 2 * BLOCK_SIZE * self.cache_dtype.itemsize
        sizes = (head_bytes * shape.num_kv_heads * shape.head_dim for shape in self.model.attention)
        return list(zip(self.rings, sizes, strict=True))

    def _tensors(self) -> list[Tensor]:
        return self.caches + ([] if self.states is None else self.states.tensors)

    def _new_bucket(self, batch_size: int, distribution: Distribution) -> Bucket:
        """A graph is captured on a batch of padding alone, which changes no row however it runs."""
        sampled = torch.empty(batch_size, 2 * ROW_SAMPLES + 1, device=self.device)
        bucket = Bucket(step_message([], batch_size).to(self.device), sampled)
        if self.graphs is not None:
            work = partial(self._decode_into, bucket, distribution)
            work()  # It compiles and loads the kernels, which cannot be done in a capture.
            self._capture = self._capture or self.graphs()
            bucket.replay = self._capture(work)
        return bucket

    def _decode_into(self, bucket: Bucket, distribution: Distribution) -> None:
        inputs = self.tables.decode_inputs(bucket.message)
        bucket.sampled.copy_(self.decode(inputs, distribution))
        self.tables.tokens[inputs.seats] = bucket.sampled[:, 0].long()


def bucket_size(rows: int, device: torch.device) -> int:
    """The rows of a step, with its padding. Never 1, for which torch would compile again."""
    if rows <= 8:
        return max(2, next_power_of_two(rows))
    # A CPU pays for each row. A GPU pays for each graph, and little for rows up to a tile's worth.
    multiple = 8 if device.type == "cpu" else 16 if rows <= 64 else 64
    return rows + -rows % multiple
