"""What `ramet sample` keeps beside its output, to resume and to filter again.

    .ramet-samples/OUT.json                  what the output OUT is sampled with
    .ramet-samples/DIGEST/responses.jsonl    each problem's responses, in the order they ended
    .ramet-samples/DIGEST/choices.json       the device and precision that they began with

DIGEST stands for the model, the data and the settings, so outputs that differ only in their filter
share their responses.
"""

import hashlib
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from ramet.errors import UsageError
from ramet.pictures import Picture, map_pictures
from ramet.rewards.functions import Abstention
from ramet.rewards.records import verdict_row
from ramet.runs.atomic import append, is_foreign, write_atomic
from ramet.runs.folder import lock_folder, read_versioned, to_lines, write_versioned
from ramet.types import Completion, Group, Rollout, Trajectory, Verdict

FOLDER = ".ramet-samples"
_VERDICT_KEYS = ("rewards", "reward", "correct", "parsed", "timed_out", "failure")


def check_output(out: Path) -> None:
    """Refuses to replace anything but an output of `ramet sample`, as that wrote it."""
    if os.path.lexists(out) and (not _record(out).is_file() or is_foreign(out.parent, out.name)):
        raise UsageError(
            f"{out} exists, and ramet sample did not write it or it has been edited since. Move "
            "it, or choose another file with --out."
        )
    nearest = next(folder for folder in out.absolute().parents if folder.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise UsageError(f"{out} cannot be made inside {nearest}. Choose another file with --out.")


class SampleStore:
    """The responses on the disk. Only their places in the file are in memory."""

    def __init__(self, out: Path, description: Mapping[str, Any]) -> None:
        """`description` has all that the responses depend on, by its name for the user."""
        text = json.dumps(description, sort_keys=True)
        self._out, self._description = out, json.loads(text)
        self.folder = out.parent / FOLDER / hashlib.sha256(text.encode()).hexdigest()[:16]
        self._responses = self.folder / "responses.jsonl"
        self._choices = self.folder / "choices.json"
        self._offsets: dict[int, int] = {}
        """By the number of a problem's request."""

    def __contains__(self, number: int) -> bool:
        return number in self._offsets

    def __len__(self) -> int:
        return len(self._offsets)

    @contextmanager
    def opened(self, num_problems: int) -> Iterator["SampleStore"]:
        """If it is unfinished, the problems on which grading has failed count as not yet done."""
        self._check_same_sampling()
        with lock_folder(self.folder, "ramet sample"):
            failed = self._index()
            for number in failed if len(self) < num_problems else ():
                del self._offsets[number]
            yield self

    def earlier_choices(self) -> dict[str, Any] | None:
        return read_versioned(self._choices, ["device"]) if self else None

    def keep_choices(self, choices: Mapping[str, Any]) -> None:
        write_versioned(self._choices, choices)

    def add(self, groups: Sequence[Group]) -> None:
        """The verdicts are the grader's own. What is correct depends on all the others too."""
        self.mark_output(is_written=False)
        offset = self._responses.stat().st_size
        records = [
            {"number": group.request.number, "rollouts": [*map(_to_json, group.rollouts)]}
            for group in groups
        ]
        lines = [to_lines([record]) for record in records]
        append(self._responses, "".join(lines))
        for group, line in zip(groups, lines, strict=True):
            self._offsets[group.request.number] = offset
            offset += len(line.replace("\n", os.linesep))

    def rollouts(self) -> Iterator[tuple[int, tuple[Rollout, ...]]]:
        """Each problem's number and rollouts, in the order of the numbers."""
        with self._responses.open("rb") as file:
            for number in sorted(self._offsets):
                file.seek(self._offsets[number])
                yield number, tuple(map(_from_json, json.loads(file.readline())["rollouts"]))

    def mark_output(self, *, is_written: bool) -> None:
        record = {"description": self._description, "is_written": is_written}
        write_versioned(_record(self._out), record)

    def _check_same_sampling(self) -> None:
        record = read_versioned(_record(self._out), ["description", "is_written"])
        if record is None or (record["is_written"] and not self._out.exists()):
            return
        before, now = record["description"], self._description
        changes = [
            f"{key} was {before.get(key)!r} and is now {now.get(key)!r}"
            if " " not in key
            else f"{key} has changed"
            for key in sorted(before.keys() | now.keys())
            if before.get(key) != now.get(key)
        ]
        if changes:
            in_the_way = self._out if self._out.exists() else _record(self._out)
            raise UsageError(
                f"{self._out} was begun in another way: {'; '.join(changes)}. Choose another file "
                f"with --out, or delete {in_the_way} to begin anew."
            )

    def _index(self) -> set[int]:
        """Finds each problem's latest line, and returns the problems with a failure in grading."""
        if not self._responses.exists():
            write_atomic(self._responses, "")
        failed: set[int] = set()
        offset, line = 0, b"\n"
        with self._responses.open("rb") as file:
            for line in file:
                if record := _whole_record(line):
                    self._offsets[record["number"]] = offset
                    failed.discard(record["number"])
                    if any(map(_has_failed, record["rollouts"])):
                        failed.add(record["number"])
                offset += len(line)
        if not line.endswith(b"\n"):
            append(self._responses, "\n")
        return failed


def _record(out: Path) -> Path:
    return out.parent / FOLDER / f"{out.name}.json"


def _whole_record(line: bytes) -> dict[str, Any] | None:
    """None for what a kill has left of a line."""
    try:
        return dict(json.loads(line))
    except ValueError:
        return None


def _has_failed(saved: dict[str, Any]) -> bool:
    """A judge that does not answer gives its reward as None."""
    is_missing = saved["rewards"] and saved["reward"] is None
    return bool(saved["failure"] or saved["timed_out"] or is_missing)


def _to_json(rollout: Rollout) -> dict[str, Any]:
    played, saved = rollout.trajectory, verdict_row(rollout)
    return {
        "response": played.response,
        "messages": map_pictures(Picture.data_url, played.messages),
        "tokens": len(played.completion.token_ids),
        "truncated": played.truncated,
        "abstains": isinstance(rollout.verdict, Abstention),
        **{key: saved.get(key) for key in _VERDICT_KEYS},
    }


def _from_json(saved: dict[str, Any]) -> Rollout:
    completion = Completion((0,) * saved["tokens"], (), 0.0, saved["truncated"])
    played = Trajectory.of_reply(saved["response"], completion)
    kind = Abstention if saved["abstains"] else Verdict
    return Rollout(
        replace(played, messages=saved["messages"] and tuple(saved["messages"])),
        kind(saved["rewards"], saved["correct"], saved["parsed"]),
        saved["reward"],
        timed_out=saved["timed_out"],
        failure=saved["failure"],
    )
