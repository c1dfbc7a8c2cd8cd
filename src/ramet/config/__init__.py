"""Every setting, with its type, default and explanation, and how settings are loaded."""

from ramet.config.run import Config

__all__ = ["Config"]
