"""What to ask Modal for. Its client accepts any GPU, and fails only after the upload."""

import re
from dataclasses import dataclass

from ramet.errors import UsageError, suggestion

GPUS = {
    "T4": 8,
    "L4": 8,
    "A10": 4,
    "L40S": 8,
    "A100": 8,
    "A100-40GB": 8,
    "A100-80GB": 8,
    "RTX-PRO-6000": 8,
    "H100": 8,
    "H100!": 8,
    "H200": 8,
    "B200": 8,
    "B200+": 8,
}
"""With the most that one container can have."""
DEFAULT_GPU = "A100-80GB:2"
CPUS_EACH, GIGABYTES_EACH = 4, 32


@dataclass(frozen=True, slots=True)
class Hardware:
    gpu: str | None
    count: int

    @classmethod
    def of(cls, text: str) -> "Hardware":
        if text.lower() == "none":
            return cls(None, 0)
        kind, colon, count = text.upper().partition(":")
        if kind not in GPUS:
            raise UsageError(
                f"--gpu is {text!r}, and Modal has no such GPU.{suggestion(kind, GPUS)} Write TYPE "
                f"or TYPE:COUNT, with one of: {', '.join(GPUS)}; or none."
            )
        if colon and not (re.fullmatch("[1-9]", count) and int(count) <= GPUS[kind]):
            counts = ", ".join(map(str, range(1, GPUS[kind] + 1)))
            raise UsageError(f"--gpu is {text!r}, but the count of {kind} is one of: {counts}.")
        return cls(kind, int(count or 1))

    @property
    def spec(self) -> str | None:
        return self.gpu and f"{self.gpu}:{self.count}"

    @property
    def cpus(self) -> int:
        return CPUS_EACH * max(self.count, 1)

    @property
    def gigabytes(self) -> int:
        """What is reserved. A container may use more where its machine has it."""
        return GIGABYTES_EACH * self.count or 8
