"""Every setting, with its type, default and explanation."""

from ramet.config.run import Config
from ramet.config.task import TaskConfig

__all__ = ["Config", "TaskConfig"]
