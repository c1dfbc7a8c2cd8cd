"""`ramet report`: for a run, several runs or a study."""

import os
from collections.abc import Collection, Sequence
from pathlib import Path

from ramet.errors import UsageError
from ramet.report.charts import Section
from ramet.report.export import FORMATS, export
from ramet.report.folder import RunFolder
from ramet.report.page import write_page
from ramet.report.stored import Arms, StoredRun
from ramet.report.study import StudyFolder
from ramet.report.verdicts import verdicts


def write_report(
    folders: Sequence[Path], out: Path | None = None, formats: Collection[str] = ()
) -> tuple[Path, Section | None]:
    """Returns where it is, and a study's comparison."""
    if unknown := set(formats) - set(FORMATS):
        raise UsageError(f"--save cannot be {min(unknown)!r}. It takes: {', '.join(FORMATS)}.")
    out = out or (folders[0] if len(folders) == 1 else Path())
    path = out if out.suffix == ".html" else out / "report.html"
    study, comparison, metric = StudyFolder(folders[0]), None, ""
    if len(folders) == 1 and (outline := study.outline()):
        found = {a: [StoredRun.read(study.run(a, s)) for s in outline.seeds] for a in outline.arms}
        arms = {arm: started for arm, runs in found.items() if (started := [r for r in runs if r])}
        comparison, metric = verdicts(study.summarise(outline)), outline.metric
    else:
        arms = _runs(folders)
    title = folders[0].resolve().name if len(folders) == 1 else f"{len(arms)} runs"
    shown = write_page(path, title, arms, comparison, metric)
    if formats:
        export(shown, path.with_suffix(""), formats)
    return path, comparison


def _runs(folders: Sequence[Path]) -> Arms:
    """Each is named by what its path does not share with the others."""
    paths = list(dict.fromkeys(folder.resolve() for folder in folders))
    root, arms = os.path.commonpath([path.parent for path in paths]), {}
    for path in paths:
        if (run := StoredRun.read(RunFolder(path))) is None:
            alone = StudyFolder(path).outline() is not None
            why = "a study, which has a report to itself" if alone else "not a run's folder"
            raise UsageError(f"{path} is {why}. Give run folders, or the folder of one study.")
        arms[path.relative_to(root).as_posix()] = [run]
    return arms
