"""Recurrent states by seat, against whole sequences that are read one token at a time."""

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
from helpers.tiny import CPU

from ramet.inference.states import EMPTY_SEAT, SPARE_SEAT, RecurrentStates
from ramet.kernels import recurrent


@pytest.mark.parametrize("large_state", [1, 10**9])
@pytest.mark.parametrize("is_delta_rule", [True, False])
def test_states_go_on_through_prefills_forks_decoding_and_observations(
    monkeypatch, is_delta_rule, large_state
):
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

    # Observations of 1 and of 70 tokens, of which the second is saved in another seat.
    rows = {4: [*rows[4], 120], 3: [*rows[2], *range(121, 191)], 2: rows[2]}
    extension = states.for_prefill([0, *range(70)], {4: 0, 3: 70}, starts=[4, 2])
    read(extension, list(range(120, 191)), [rows[4], rows[3]])
    rows = {seat: [*row, 195 + seat] for seat, row in rows.items()}
    read(states.for_decode(torch.tensor(list(rows))), [199, 198, 197], rows.values())
