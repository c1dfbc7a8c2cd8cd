"""The tasks math, math500 and aime24."""

import os
import random
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from ramet.config.task import TaskConfig
from ramet.execution.pool import Pool
from ramet.tasks.base import Traits
from ramet.tasks.cells import A_DATE, answer_text, cell_text
from ramet.tasks.math.compare import MAX_LENGTH, Comparison, expressions_in
from ramet.tasks.parsing import after_thinking, last_boxed
from ramet.tasks.qa import COLUMNS, QATask, verdict
from ramet.types import Row, Verdict

DEFAULT_SECONDS = 5.0
MOST_PARSED = 200
"""Parsing takes about 20 ms, so at the start only so many kinds of expression are tried."""
WORKERS = min(os.cpu_count() or 1, 8)
SOURCES = """
    math500 math_dapo math_dapo_reasoning lighteval/math huggingfaceh4/math-500 amc23
    digitallearninggmbh/math-lighteval aime aime24 aime25 aime2024 aime2025 huggingfaceh4/aime_2024
    numina_aops_forum numina_synthetic_math numina_amc_aime numina_synthetic_amc numina_cn_k12
    numina_olympiads
"""
_DATE = re.compile(r"\d+([-/.])\d\d?\1\d+(?: 00:00:00)?")


def _symbolic_handler() -> Any:
    from ramet.tasks.math.symbolic import make_handler  # Only the workers need sympy.

    return make_handler()


class Math(QATask):
    instruction = "Work through it step by step, then put the final answer in \\boxed{}."
    traits = Traits(
        built_in=True,
        columns=(*COLUMNS, "level"),
        hub="DigitalLearningGmbH/MATH-lighteval",
        slow=True,
        data_source="DigitalLearningGmbH/MATH-lighteval",
        grades_sources=tuple(SOURCES.split()),
    )

    def __init__(self, config: TaskConfig) -> None:
        super().__init__(config)
        seconds = DEFAULT_SECONDS if config.timeout == "auto" else config.timeout
        self._pool = Pool(_symbolic_handler, WORKERS, seconds, processor_time=True)
        self._same = Comparison(lambda *request: self._pool.call(request))

    def read_gold(self, row: Row) -> str:
        """The answer may be given bare, or at the end of a worked solution."""
        text = answer_text(row)
        if _DATE.fullmatch(text) and re.search(r"(?:19|20)\d\d", text):
            raise ValueError(f"`answer` is {text!r}, {A_DATE}")
        return last_boxed(text) or text.rpartition("####")[2].strip() or text

    def grade(self, response: str, problem: Row) -> Verdict:
        text = after_thinking(response)
        after_box = text.rpartition("\\boxed")[2]
        answer = self.asked_answer(after_box, problem) or last_boxed(text)
        correct = answer is not None and self._same(self.read_gold(problem), answer)
        forms = self.asked_forms(problem)
        wanted = f"the answer as {forms[0].write('...')}" if forms else "the answer in \\boxed{}"
        return verdict(answer, valid=answer is not None, correct=correct, wanted=wanted)

    def solution(self, problem: Row) -> str | None:
        gold, work = self.gold(problem), cell_text(problem.get("solution"))
        if gold is None:
            return work or None
        if last_boxed(work) != gold:
            work = f"{work}\nThe answer is $\\boxed{{{gold}}}$.".strip()
        return self.as_asked(work, problem)

    def category(self, problem: Row) -> str | None:
        level = problem.get("level")
        return None if level in (None, "") else re.sub(r"^Level |\.0$", "", str(level).strip())

    def unreadable(self, problems: Sequence[Row]) -> Sequence[int]:
        if self.config.reward:
            return []
        golds = [self.read_gold(row) for row in problems]
        parts = {gold: expressions_in(gold) for gold in set(golds) if len(gold) <= MAX_LENGTH}
        shapes = {_shape(part): part for gold in sorted(parts) for part in parts[gold]}
        parsed = random.Random(0).sample(sorted(shapes), min(len(shapes), MOST_PARSED))
        with ThreadPoolExecutor(WORKERS) as threads:
            readable = threads.map(self._is_readable, [shapes[shape] for shape in parsed])
        failed = {shape for shape, is_read in zip(parsed, readable, strict=True) if not is_read}
        good = {gold for gold in parts if failed.isdisjoint(map(_shape, parts[gold]))}
        return [i for i, gold in enumerate(golds) if gold not in good]

    def close(self) -> None:
        self._pool.close()

    def _is_readable(self, expression: str) -> bool:
        try:
            return bool(self._pool.call((expression, None, "")))
        except TimeoutError:
            return False


class Math500(Math):
    traits = replace(
        Math.traits,
        hub="HuggingFaceH4/MATH-500",
        benchmark=True,
        file_order_split=(450, 50),
        data_source="HuggingFaceH4/MATH-500",
        grades_sources=(),
    )


class AIME24(Math):
    traits = replace(
        Math.traits,
        hub="HuggingFaceH4/aime_2024",
        benchmark=True,
        file_order_split=(24, 6),
        data_source="aime24",
        grades_sources=(),
    )


def _shape(expression: str) -> str:
    """Expressions that differ only in their numbers are equally readable, so one is parsed."""
    return re.sub(r"\d+", "1", expression)
