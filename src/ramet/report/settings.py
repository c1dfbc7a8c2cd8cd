"""What a report says of its runs' settings."""

from typing import Any

from ramet.config.load import every_value, field_of
from ramet.report.plots import ReportSection, Table
from ramet.report.stored import Arms, StoredRun, has_seeds
from ramet.utils.redact import hide_folders

MAIN_SETTINGS = {"model": "Model", "task.name": "Task", "algorithm.name": "Algorithm"}


def describe_settings(arms: Arms) -> ReportSection:
    """The settings in which the arms differ, and then those that they share and are no default."""
    by_arm = [_settings(run) for run, *_ in arms.values()]
    ignored = ("out", "warmstart.reuse", *(["seed"] if has_seeds(arms) else []))
    differing, changed, lead = [], [], []
    for key in dict.fromkeys(key for settings in by_arm for key in settings if key not in ignored):
        values = [settings.get(key, "") for settings in by_arm]
        shown = [hide_folders(str(value)) for value in values]
        field = field_of(key)
        if any(value != values[0] for value in values):
            differing.append([key, *shown])
        elif key in MAIN_SETTINGS or field is None:
            lead.append(f"{MAIN_SETTINGS.get(key, key)}: {shown[0]}.")
        elif values[0] != field.default:
            changed.append([key, shown[0]])
    lead += ["They have the same settings."] if len(arms) > 1 and not differing else []
    tables = [
        Table("Settings that differ", ["Differs in", *arms], differing),
        Table("Settings", ["Setting", "Value"], changed, folded="Others that are not the default"),
    ]
    return ReportSection("Settings", tables=[t for t in tables if t.rows], lead=[" ".join(lead)])


def _settings(run: StoredRun) -> dict[str, Any]:
    """With what task.name has come to, and each evaluation set's grader."""
    values = every_value(run.config)
    values["task.name"] = run.info["resolved"].get("task.name", run.config.task.name)
    for subset, grader in run.folder.grading_info().get("graders", {}).items():
        values[f"Grader of {subset}" if subset else "Grader"] = grader
    return values
