"""How a report shows a branch together with the run that it went on from."""

from pathlib import Path

from ramet.report.stored import Arms, StoredRun, has_seeds
from ramet.runs.scores import grading_differences


def with_sources(arms: Arms) -> Arms:
    """The arms, followed by each branch's source that is not one of them and can still be read."""
    extended = dict(arms)
    for run, *_ in () if has_seeds(arms) else arms.values():
        if run.source and _label(run.source, extended) is None:
            name = run.source.name
            while name in extended:
                name += " (source)"
            extended[name] = [run.source]
    return extended


def describe_branches(arms: Arms) -> list[str]:
    """A paragraph on each arm that is a branch."""
    paragraphs, drawn = [], with_sources(arms)
    for label, (run, *_) in arms.items():
        if run.fork_step is None:
            continue
        source = _label(run.source, drawn) if run.source else Path(run.info["branch"]["run"]).name
        text = f"{label} branches from {source} after step {run.fork_step}, which the charts mark."
        if run.source is None:
            text += " That run has been moved or replaced, so its later steps are not drawn."
        elif differing := _grading_differences(run.source, run):
            text += f" It has another {' and '.join(differing)}, so their scores do not compare."
        elif not _shares_evaluations(run.source, run, run.fork_step):
            text += " It is evaluated otherwise, so their held-out scores may not compare."
        paragraphs.append(text)
    return paragraphs


def _label(run: StoredRun, arms: Arms) -> str | None:
    paths = {each.folder.path.resolve(): label for label, (each, *_) in arms.items()}
    return paths.get(run.folder.path.resolve())


def _shares_evaluations(source: StoredRun, branch: StoredRun, fork_step: int) -> bool:
    """A branch drops its source's evaluations if it has other data or evaluates in another way."""
    return all(
        branch.columns.get("time/eval", {}).get(step) == seconds
        for step, seconds in source.columns.get("time/eval", {}).items()
        if step <= fork_step
    )


def _grading_differences(source: StoredRun, branch: StoredRun) -> list[str]:
    folders = [source.folder, branch.folder]
    metrics = [*branch.sets.values()] or ["eval/reward"]
    return [*dict.fromkeys(key for each in metrics for key in grading_differences(folders, each))]
