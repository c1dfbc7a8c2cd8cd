"""Reinforcement learning of language models on rewards that a program can check.

The names in `__all__` are the public API. Importing them does not import torch.
"""

from ramet.config import Config
from ramet.errors import UsageError
from ramet.records import Verdict
from ramet.report.metrics import max_at_k, pass_at_k
from ramet.report.result import Result
from ramet.runtime.api import evaluate, train
from ramet.settings import load_config
from ramet.tasks.task import Task

__version__ = "0.1.0"

__all__ = [
    "Config",
    "Result",
    "Task",
    "UsageError",
    "Verdict",
    "evaluate",
    "load_config",
    "max_at_k",
    "pass_at_k",
    "train",
]
