"""A real vLLM as a `Generator`. `make test-vllm` runs these."""

import pytest
import torch
from helpers.contract import GeneratorContract

from ramet.inference.base import ExternalModel, Limits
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
