"""The scheduler and the block manager, against a model of the cache that holds tokens."""

from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from ramet.inference.base import Sample, SamplingParams
from ramet.inference.block_manager import slot
from ramet.inference.scheduler import Scheduler, max_blocks
from ramet.inference.states import FIRST_SEAT
from ramet.kernels.paged import BLOCK_SIZE

REQUESTS = st.lists(
    st.tuples(
        st.sampled_from([1, 2, 16, 17, 40]),
        st.integers(1, 6),
        st.integers(1, 50),
        st.integers(0, 30),
    ),
    min_size=1,
    max_size=6,
)
"""Of each group: the prompt's length, the samples, max_tokens, and the step at which it comes."""


def assert_every_block_is_free_or_counted(scheduler):
    tables = [holder.blocks for holder in (*scheduler.running.values(), *scheduler.rows())]
    held, blocks = Counter(block for table in tables for block in table), scheduler.blocks
    assert sorted([*held, *blocks._free]) == list(range(1, blocks.num_blocks + 1))
    assert blocks._ref_counts == [held[block] for block in range(blocks.num_blocks + 1)]
    seats = [row.seat for row in scheduler.rows()] + scheduler._free_seats
    assert sorted(seats) == list(range(FIRST_SEAT, FIRST_SEAT + scheduler.num_seats))
    return held


def run(schedule, cache, states, held):
    """A slot holds the whole prefix that its key stands for, and a seat all that it has read.

    Each row must read back its own.
    """
    states |= {to: states.get(source) for source, to in schedule.forks}
    cache |= {
        to * BLOCK_SIZE + i: cache.get(source * BLOCK_SIZE + i)
        for source, to in schedule.copies
        for i in range(BLOCK_SIZE)
    }
    for prefill in schedule.prefills:
        first = len(prefill.tokens) - len(prefill.slots) + 1
        for length, place in enumerate(prefill.slots, first):
            assert held[place // BLOCK_SIZE] == 1
            cache[place] = prefill.tokens[:length]
        states[prefill.seat] = prefill.tokens
    for row in schedule.rows:
        assert held[row.blocks[-1]] == 1
        cache[slot(row.blocks, row.suffix_length - 1)] = (*row.group.prompt, *row.samples[0].tokens)
    for row in schedule.rows:
        places = [slot(row.group.blocks, i) for i in range(len(row.group.prompt) - 1)]
        places += [slot(row.blocks, i) for i in range(row.suffix_length)]
        for sample in row.samples:
            whole = (*sample.prompt, *sample.tokens)
            assert [cache[place] for place in places] == [whole[: i + 1] for i in range(len(whole))]


@settings(max_examples=150)
@given(
    REQUESTS,
    st.integers(1, 20),
    st.integers(0, 12),
    st.booleans(),
    st.randoms(use_true_random=True),
)
def test_no_block_or_seat_is_leaked_shared_while_written_or_freed_twice(
    groups, rows, spare, has_states, random
):
    arrivals = [
        (step, Sample(0, (length,) * length, SamplingParams(most, (0,), stop_token_ids={0})))
        for length, samples, most, step in groups
        for _ in range(samples)
    ]
    scheduler, cache, states, finished = Scheduler(), {}, {}, []
    num_blocks = max(max_blocks(sample) for _, sample in arrivals) + spare
    scheduler.resize(num_blocks, rows, has_states=has_states)
    for step in range(31 + 50 * len(arrivals)):
        scheduler.waiting += [sample for at, sample in arrivals if at == step]
        if random.random() < 0.02:
            scheduler.preempt_all()
        if not (scheduler.waiting or scheduler.running):
            continue
        schedule = scheduler.schedule()
        run(schedule, cache, states, assert_every_block_is_free_or_counted(scheduler))
        for row in schedule.rows if has_states else ():
            whole = (*row.group.prompt, *row.samples[0].tokens)
            assert states[row.seat] == whole[:-1]
            states[row.seat] = whole
        running = [sample for row in schedule.rows for sample in row.samples]
        assert 0 < len(running) <= rows
        for sample in running:
            sample.append(random.choices([0, 1, 2], [1, 60, 4])[0], 0.0, 0.0, None)
        finished += scheduler.advance(schedule.rows)
        assert_every_block_is_free_or_counted(scheduler)
    assert Counter(map(id, finished)) == Counter(id(sample) for _, sample in arrivals)
    assert scheduler.blocks.num_free_blocks == scheduler.blocks.num_blocks


def test_a_high_limit_on_the_length_keeps_no_request_waiting_while_there_is_room():
    scheduler = Scheduler()
    scheduler.resize(20_000 // BLOCK_SIZE, 32)
    for number in range(32):
        scheduler.add(Sample(number, (number, 1), SamplingParams(8192, (0,))))
    assert len(scheduler.schedule().rows) == 32
