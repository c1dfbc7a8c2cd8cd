"""The engines that need no other package. tests/with_vllm has the same tests for vLLM."""

import pytest
from helpers.contract import GeneratorContract
from helpers.tiny import CPU

from ramet.inference.base import Limits
from ramet.inference.build import build_engine
from ramet.models.loading import load_policy


class TestEngines(GeneratorContract):
    @pytest.fixture(params=["native", "native, as on a GPU", "transformers"])
    def engine(self, request, path):
        name, _, as_on_a_gpu = request.param.partition(",")
        engine = build_engine(load_policy(path, CPU), Limits(64, 10**8, 64), self.decode, name)
        if as_on_a_gpu:
            engine.reads_late = True
        return engine
