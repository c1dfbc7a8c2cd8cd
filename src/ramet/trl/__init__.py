"""TRL's `GRPOConfig` and `GRPOTrainer`, as a translation onto `ramet.train`.

A script for TRL runs once its import is `from ramet.trl import GRPOConfig, GRPOTrainer`.
"""

from ramet.trl.config import GRPOConfig
from ramet.trl.trainer import GRPOTrainer

__all__ = ["GRPOConfig", "GRPOTrainer"]
