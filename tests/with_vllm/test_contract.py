"""A real vLLM as a `Generator`. `make test-vllm` runs these."""

from dataclasses import replace

import pytest
import torch
from helpers.contract import PROMPTS, GeneratorContract, assert_scored_by
from helpers.tiny import drain

from ramet.inference.base import ExternalModel, Limits, SamplingParams
from ramet.inference.vllm import ColocatedVllmEngine
from ramet.models.loading import load_policy

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


class TestVllm(GeneratorContract):
    @pytest.fixture(scope="class")
    @classmethod
    def engine(cls, path):
        model = ExternalModel(
            path, trusted=False, device=DEVICE, dtype=torch.float32, compiles=False
        )
        policy = load_policy(path, DEVICE)
        engine = ColocatedVllmEngine(policy, model, Limits(64, 10**8, 64), cls.decode)
        yield engine
        engine.close()

    def test_aborted_requests_hand_back_what_they_have_written(self, engine, stock):
        params = [SamplingParams(12, (i,)) for i in range(len(PROMPTS))]
        for i, prompt in enumerate(PROMPTS):
            engine.add_request(i, tuple(prompt), params[i])
        for _ in range(5):
            assert not engine.step()
        written = engine.abort_requests()
        assert all(0 < len(written[i].token_ids) < 12 for i in range(len(PROMPTS)))
        assert (engine.step(), engine.abort_requests()) == ({}, {})
        for i, prompt in enumerate(PROMPTS):
            engine.add_request(i, tuple(prompt), replace(params[i], written=written[i]))
        groups = drain(engine, len(PROMPTS), 1)
        for i, [whole] in enumerate(groups):
            assert whole.token_ids[: len(written[i].token_ids)] == written[i].token_ids
        assert_scored_by(stock, groups)
