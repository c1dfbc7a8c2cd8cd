"""What `ramet check` prints."""

import textwrap
from dataclasses import dataclass, field

from ramet.types import ONLY_TASK, Verdict

WIDTH = 100


@dataclass(slots=True)
class Findings:
    """A prompt, figures by name, and problems: of a whole run, or of one task of a mix."""

    task: str = ONLY_TASK
    problems: list[str] = field(default_factory=list)
    """The tasks of a mix add to the run's list."""
    prompt: str = ""
    transcript: str = ""
    """An episode after that prompt."""
    figures: dict[str, str] = field(default_factory=dict)
    rejected: list[Verdict] = field(default_factory=list)
    """The verdicts on gold answers, if none passes in any usual form."""
    tasks: dict[str, "Findings"] = field(default_factory=dict)

    @property
    def doomed(self) -> bool:
        return any(problem.startswith("Problem") for problem in self.problems)

    def of_task(self, name: str) -> "Findings":
        return self.tasks.setdefault(name, Findings(name, self.problems)) if name else self

    def add(self, problem: str, *, fatal: bool = False) -> None:
        """`problem` ends with its fix. A fatal one would make the run fail, or learn nothing."""
        where = f" in tasks.{self.task}" if self.task else ""
        self.problems.append(f"{'Problem' if fatal else 'Warning'}{where}: {problem}")

    def text(self) -> str:
        parts = [f"[tasks.{name}]\n{task._describe()}" for name, task in self.tasks.items()]
        parts.append(("[the whole run]\n" if parts else "") + self._describe())
        wrapper = textwrap.TextWrapper(WIDTH, subsequent_indent="  ", break_on_hyphens=False)
        problems = "\n".join(map(wrapper.fill, self.problems))
        return "\n\n".join([*parts, problems or "No problem was found."])

    def _describe(self) -> str:
        texts = {
            "A prompt, as the model reads it": self.prompt,
            "An episode after it": self.transcript,
        }
        quoted = [
            f"{title}:\n{textwrap.indent(text, '  | ', lambda _: True)}"
            for title, text in texts.items()
            if text
        ]
        width = max(map(len, self.figures), default=0)
        lines = (f"{name:<{width}}  {figure}" for name, figure in self.figures.items())
        return "\n\n".join([*quoted, "\n".join(lines)])
