"""Recurrent states by seat, against whole sequences that are read one token at a time."""

from dataclasses import replace

import pytest
import torch
from helpers.mixers import (
    CHANNELS,
    WIDTH,
    at,
    make_mixers,
    naive_convolution,
    naive_scan,
    random_scan_inputs,
)
from helpers.tiny import (
    CPU,
    OVERLAPPING_PROMPTS,
    make_engine,
    naive_logprobs,
    save_tiny,
    stock_model,
)

from ramet.inference.base import Distribution, SamplingParams
from ramet.inference.states import EMPTY_SEAT, SPARE_SEAT, RecurrentStates
from ramet.inference.transformers import cache_bytes
from ramet.kernels import recurrent
from ramet.models.loading import load_policy


@pytest.mark.parametrize("large_state", [1, 10**9])
@pytest.mark.parametrize("is_delta_rule", [True, False])
def test_states_go_on_through_a_prefill_forks_and_decoding(monkeypatch, is_delta_rule, large_state):
    monkeypatch.setattr(recurrent, "LARGE_STATE", large_state)
    torch.manual_seed(0)
    states = RecurrentStates(make_mixers(is_delta_rule), CPU)
    states.allocate(5)
    assert sum(tensor[0].nbytes for tensor in states.tensors) == states.seat_bytes
    for tensor in states.tensors:
        tensor[2:] = torch.nan
    inputs, channels = random_scan_inputs(200, is_delta_rule), torch.randn(200, CHANNELS)
    weight, bias = torch.randn(CHANNELS, WIDTH), torch.randn(CHANNELS)

    def read(mixer, tokens, sequences):
        """The pass over `tokens` must give what each sequence gives alone."""
        convolved = mixer.convolve(channels[tokens], weight, bias)
        scanned = mixer.scan(at(inputs, tokens))
        for sequence in sequences:
            new = [place for place, token in enumerate(sequence) if token in tokens]
            places = [tokens.index(sequence[place]) for place in new]
            wanted = naive_convolution(channels[sequence], weight, bias)
            torch.testing.assert_close(convolved[places], wanted[new])
            torch.testing.assert_close(scanned[places], naive_scan(at(inputs, sequence))[0][new])

    # A prompt of 70 tokens that goes on for 5 more, and one of 2 that shares its first token.
    long, short = list(range(70)), [0, 75]
    prefill = states.for_prefill([*range(75), 1], {2: 69, 3: 74, 4: 75})
    read(prefill, list(range(76)), [list(range(75)), short])
    states.copy([(2, 5), (EMPTY_SEAT, 6)])
    rows = {5: long, 2: long, 3: list(range(75)), 6: [], 4: short}
    for first in (80, 90, 100, 110):
        tokens = list(range(first, first + 7))
        rows = {seat: [*row, tokens[i]] for i, (seat, row) in enumerate(rows.items())}
        seats = torch.tensor([*rows, SPARE_SEAT, SPARE_SEAT])
        read(states.for_decode(seats), tokens, rows.values())


@pytest.mark.parametrize("reads_late", [False, True])
@pytest.mark.parametrize("kind", ["lfm2", "qwen3_5_text", "nemotron_h"])
def test_rows_keep_their_own_states_through_forks_preemption_and_turns(tmp_path, kind, reads_late):
    path = save_tiny(tmp_path, kind)
    policy = load_policy(path, CPU)
    # Room for a few rows, and for the keys of fewer.
    room = 8 * RecurrentStates(policy.mixers, CPU).seat_bytes + 30 * 2048
    engine = make_engine(policy, rows=10, cache_bytes=room)
    engine.reads_late = reads_late
    prompts = [tuple(prompt) for prompt in OVERLAPPING_PROMPTS for _ in range(4)]
    # At this temperature, a prompt's samples share a row for some tokens before they fork.
    params = [
        SamplingParams(70, (i,), Distribution(0.3), frozenset(range(0, 261, 64)), later_tokens=40)
        for i in range(len(prompts))
    ]

    def turn():
        for i, prompt in enumerate(prompts):
            engine.add_request(i, prompt, params[i])
        done = {}
        for _ in range(9):
            done |= engine.step()
        engine.sleep()  # Every row is then recomputed, in whatever seat is free.
        while len(done) < len(prompts):
            done |= engine.step()
        return [done[i] for i in range(len(prompts))]

    for _ in range(2):
        completions = turn()
        contexts = [prompt + own.history for prompt, own in zip(prompts, params, strict=True)]
        pairs = [(context, c.token_ids) for context, c in zip(contexts, completions, strict=True)]
        with torch.no_grad():
            wanted = torch.cat(naive_logprobs(stock_model(path), pairs, 0.3))
        actual = torch.tensor([logprob for c in completions for logprob in c.logprobs])
        torch.testing.assert_close(actual, wanted, atol=3e-4, rtol=0)
        assert len({c.token_ids for c in completions}) > len({c.token_ids[0] for c in completions})
        params = [
            replace(own, history=(*c.token_ids, 7, 8, 9), max_tokens=12, later_tokens=0)
            for own, c in zip(params, completions, strict=True)
        ]


@pytest.mark.parametrize(
    ("kind", "token_bytes", "state_bytes"),
    [("llama", 256, 0), ("lfm2", 128, 32 * 3 * 4), ("qwen3_5_text", 128, (80 * 4 + 384) * 4)],
)
def test_generate_counts_keys_only_in_the_layers_that_have_them(
    tmp_path, kind, token_bytes, state_bytes
):
    """A layer's keys and values are 2 heads of 8 numbers each."""
    measured = cache_bytes(stock_model(save_tiny(tmp_path, kind)))
    assert measured == (pytest.approx(state_bytes, abs=8), token_bytes)  # It also holds a count.
