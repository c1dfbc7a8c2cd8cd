"""The usual GPUs by name, for planning a run on one that is not here."""

import re
from dataclasses import dataclass

from ramet.errors import UsageError, suggestion

GIGABYTES = {
    "T4": 16,
    "L4": 24,
    "A10": 24,
    "A100": 40,
    "A100-40GB": 40,
    "L40S": 48,
    "A100-80GB": 80,
    "H100": 80,
    "H100!": 80,
    "RTX-PRO-6000": 96,
    "H200": 141,
    "B200": 180,
    "B200+": 180,
}
"""By the names that Modal has for them."""
ALIASES = {
    "A10G": "A10",
    "L40": "L40S",
    "A100-40G": "A100-40GB",
    "A100-80G": "A100-80GB",
    "H100-80GB": "H100",
}
WITHOUT_BF16 = ("T4",)


@dataclass(frozen=True, slots=True)
class Card:
    """A kind of GPU."""

    name: str
    gigabytes: float


def parse_cards(text: str) -> tuple[Card, int | None]:
    """From `L4`, `24GB` or `L4:2`: the kind, and how many if that is given."""
    kind, colon, count = text.partition(":")
    name = kind.upper().replace("_", "-")
    name = ALIASES.get(name, name)
    size = re.fullmatch(r"([1-9]\d{0,3}) ?GB?", name)
    if not (size or name in GIGABYTES) or (colon and not re.fullmatch(r"[1-9]\d{0,3}", count)):
        raise UsageError(
            f"--gpu is {text!r}.{suggestion(name, GIGABYTES)} Write TYPE or TYPE:COUNT, with a "
            f"size such as 24GB or one of: {', '.join(GIGABYTES)}."
        )
    return Card(name, int(size[1]) if size else GIGABYTES[name]), int(count) if colon else None
