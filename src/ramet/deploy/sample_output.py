"""The output of `ramet sample`: the input's rows, each with its stored responses."""

import json
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean

from ramet.data.samples import SampledResponse, of_rollout, pass_rate_of, with_samples
from ramet.data.whole import WholeData
from ramet.data.writers import write_rows
from ramet.deploy.sample_filter import SampleFilter
from ramet.errors import UsageError
from ramet.rewards.referee import Referee
from ramet.runs.atomic import writing_into
from ramet.runs.sample_store import SampleStore
from ramet.types import Group, GroupRequest, Prompt, Row

log = logging.getLogger(__name__)


@dataclass(slots=True)
class SampleOutput:
    """Reads the store as often as it has to, and holds one row's responses at a time."""

    data: WholeData
    requests: Sequence[GroupRequest]
    store: SampleStore
    referee: Referee
    choice: SampleFilter
    held_out: set[str]
    """The ids of the problems that the run holds out."""
    _counts: Counter[str] = field(default_factory=Counter)
    _rates: list[float] = field(default_factory=list)

    def write(self, out: Path) -> None:
        self._observe_verdicts()
        with writing_into(out.parent) as scratch:
            if next(self._rows(as_text=False), None) is None:
                self._log_summary()
                raise UsageError(
                    f"{self.choice.flag} leaves no row, so nothing is written. The responses are "
                    "kept, and the same command with another filter does not generate again."
                )
            write_rows(scratch / out.name, lambda: self._rows(as_text=out.suffix == ".parquet"))
            self.store.mark_output(is_written=True)
        self._log_summary()
        counts = self._counts
        log.info(
            f"Wrote {counts['kept rows']} of {counts['rows']} rows, with "
            f"{counts['kept responses']} responses, to {out}."
        )

    def _observe_verdicts(self) -> None:
        """What counts as correct can depend on every verdict, and must not on their order."""
        for _, rollouts in self.store.rollouts():
            self.referee.evidence.add([r.verdict for r in rollouts if r.is_graded()])

    def _responses(self) -> Iterator[list[SampledResponse]]:
        for number, rollouts in self.store.rollouts():
            [group] = self.referee.settle([Group(self.requests[number], Prompt("", ()), rollouts)])
            yield [*map(of_rollout, group.rollouts)]

    def _rows(self, *, as_text: bool) -> Iterator[Row]:
        """With `as_text` an episode is JSON, since its calls' arguments have no common type."""
        self._counts, self._rates = Counter(), []
        sampled_ids, sampled = {r.problem.id for r in self.requests}, self._responses()
        has_episodes = self.referee.config.has_episodes()
        for problem_id, row in self.data.rows():
            responses = next(sampled) if problem_id in sampled_ids else []
            rate = pass_rate_of(responses)
            kept = self.choice.kept(responses, rate, is_held_out=problem_id in self.held_out)
            self._count(responses, rate, kept)
            if kept is not None:
                whole = with_samples(row, kept, rate, has_episodes=has_episodes)
                if has_episodes and as_text:
                    whole["episodes"] = [*map(json.dumps, whole["episodes"])]
                yield whole

    def _count(
        self,
        responses: list[SampledResponse],
        rate: float | None,
        kept: list[SampledResponse] | None,
    ) -> None:
        self._rates += [] if rate is None else [rate]
        self._counts.update(
            {
                "rows": 1,
                "unsampled rows": not responses,
                "kept rows": kept is not None,
                "responses": len(responses),
                "kept responses": len(kept or ()),
                "truncated": sum(r.verdict["truncated"] for r in responses),
                "ungraded": sum(r.reward is r.verdict["correct"] is None for r in responses),
            }
        )

    def _log_summary(self) -> None:
        counts, rates = self._counts, self._rates
        if rates:
            never, always = rates.count(0), rates.count(1)
            log.info(
                f"The mean pass rate is {fmean(rates):.3f}. Of {len(rates)} rows, {never} are "
                f"never solved, {len(rates) - never - always} sometimes and {always} always."
            )
        else:
            log.warning(
                "Nothing says which responses are correct, so no row has a pass rate. Name the "
                "deciding reward in task.correct, or give a task.threshold."
            )
        if unsampled := counts["unsampled rows"]:
            fate = "are left out" if self.choice.flag else "have no responses"
            log.warning(f"{unsampled} rows are no problems for this task, and {fate}.")
        of_all = f"of {counts['responses']} responses"
        if counts["ungraded"] and self.requests[0].problem.graded:
            log.warning(f"{counts['ungraded']} {of_all} have no reward, and are in no pass rate.")
        if counts["truncated"]:
            log.warning(f"{counts['truncated']} {of_all} were cut off. See eval.max_tokens.")
