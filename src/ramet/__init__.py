"""Reinforcement learning of language models on rewards that a program can check.

The names in `__all__` are the public API. Only the functions on tensors import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ramet.api import evaluate, export, load_run, train
from ramet.config import Config
from ramet.config.load import load_config
from ramet.curriculum.bandit import PromptBandit
from ramet.curriculum.base import Outcome, Sampler
from ramet.curriculum.curriculum import Curriculum
from ramet.deploy.sample import sample
from ramet.environments.base import Endpoint, Environment, Step
from ramet.errors import UsageError
from ramet.evaluation.built_in_grader import grader
from ramet.metrics.callbacks import Callback
from ramet.metrics.estimators import clusters_at_k, max_at_k, pass_at_k
from ramet.modal.api import train_on_modal
from ramet.pictures import Picture
from ramet.report.result import Result
from ramet.rewards.grade import Grade
from ramet.sandbox.program import CodeResult
from ramet.sandbox.run import run_python
from ramet.tasks.base import Task
from ramet.types import Verdict
from ramet.version import VERSION

if TYPE_CHECKING:
    from ramet.algorithms.advantages import (
        dr_grpo_advantages,
        gae_advantages,
        gate_rewards,
        gdpo_advantages,
        grpo_advantages,
        maxrl_advantages,
        passk_advantages,
        rloo_advantages,
        whiten,
    )
    from ramet.algorithms.losses import (
        cispo_loss,
        clipped_loss,
        dppo_loss,
        gspo_loss,
        kl_estimate,
        reinforce_loss,
        top_k_divergence,
        value_loss,
    )

__version__ = VERSION

__all__ = [
    "Callback",
    "CodeResult",
    "Config",
    "Curriculum",
    "Endpoint",
    "Environment",
    "Grade",
    "Outcome",
    "Picture",
    "PromptBandit",
    "Result",
    "Sampler",
    "Step",
    "Task",
    "UsageError",
    "Verdict",
    "cispo_loss",
    "clipped_loss",
    "clusters_at_k",
    "dppo_loss",
    "dr_grpo_advantages",
    "evaluate",
    "export",
    "gae_advantages",
    "gate_rewards",
    "gdpo_advantages",
    "grader",
    "grpo_advantages",
    "gspo_loss",
    "kl_estimate",
    "load_config",
    "load_run",
    "max_at_k",
    "maxrl_advantages",
    "pass_at_k",
    "passk_advantages",
    "reinforce_loss",
    "rloo_advantages",
    "run_python",
    "sample",
    "top_k_divergence",
    "train",
    "train_on_modal",
    "value_loss",
    "whiten",
]


def __getattr__(name: str) -> Any:
    if name in __all__:
        for module in ("advantages", "losses"):
            if function := vars(import_module(f"ramet.algorithms.{module}")).get(name):
                return function
    raise AttributeError(f"module 'ramet' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
