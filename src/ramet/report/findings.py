"""What `ramet check` has found."""

import textwrap
from dataclasses import dataclass, field

WIDTH = 100


@dataclass(slots=True)
class Findings:
    prompt: str = ""
    figures: dict[str, str] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    doomed: bool = False

    def add(self, problem: str, *, fatal: bool = False) -> None:
        """`problem` ends with its fix. A fatal one would make the run fail, or learn nothing."""
        self.problems.append(f"{'Problem' if fatal else 'Warning'}: {problem}")
        self.doomed |= fatal

    def text(self) -> str:
        shown = textwrap.indent(self.prompt, "  | ", lambda _: True)
        width = max(map(len, self.figures))
        lines = [f"{name:<{width}}  {figure}" for name, figure in self.figures.items()]
        problems = [textwrap.fill(p, WIDTH, subsequent_indent="  ") for p in self.problems]
        parts = [f"A prompt, as the model reads it:\n{shown}", "\n".join(lines)]
        return "\n\n".join([*parts, "\n".join(problems) or "No problem was found."])
