"""lineage.json: what a model was trained on, through any chain of runs, and what it is built on."""

import json
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from ramet.data.keys import History
from ramet.errors import UsageError
from ramet.runs import migrate
from ramet.runs.atomic import write_atomic
from ramet.runs.folder import RunFolder
from ramet.runs.provenance import check_base, check_run_base
from ramet.types import ADAPTER_FILE

LINEAGE = "lineage.json"
_RUN_KEYS = ("trained_on", "held_out", "evaluated")
_REMEMBERED = "ramet_trained_on"


def read_lineage(model: str | Path) -> dict[str, Any]:
    """The lineage of a run, of a model's folder or of a model on the Hub. Empty if it has none."""
    path = Path(model, LINEAGE)
    if isinstance(model, str) and not Path(model).exists():
        from huggingface_hub import hf_hub_download

        with suppress(Exception):  # A model that cannot be reached is reported as it is loaded.
            path = Path(hf_hub_download(model, LINEAGE))
    try:
        return dict(json.loads(path.read_bytes())) if path.is_file() else {}
    except (ValueError, TypeError):
        raise UsageError(f"{path} is damaged. Restore it from its run's folder.") from None


def write_run_lineage(run: RunFolder, history: History) -> None:
    keys = {name: sorted(getattr(history, name)) for name in _RUN_KEYS}
    write_atomic(run.path / LINEAGE, json.dumps(keys))


def write_model_lineage(folder: Path, keys: Iterable[str], base: str | None) -> None:
    """`base` is the fingerprint of the model under an adapter."""
    text = json.dumps({"trained_on": sorted(keys), "base": base})
    (folder / LINEAGE).write_text(text, encoding="utf-8")


def check_adapter_base(model: str) -> None:
    if not Path(model, ADAPTER_FILE).is_file():
        return
    if base := read_lineage(model).get("base"):
        check_base(model, base)
    elif run := run_of(model):
        check_run_base(run, model)


def run_of(model: str | Path) -> RunFolder | None:
    """The run whose model/ or best/ this is, or in whose exports/ it lies."""
    path = Path(model).absolute()
    for run in map(RunFolder, path.parents[:2]):
        if path in (run.model, run.best, run.exports / path.name) and run.info():
            return run
    return None


def model_history(model: str | Path) -> History:
    lineage = read_lineage(model)
    if not lineage and (run := run_of(model)):
        history = run_history(run)
        return History(history.trained_on, trained_prompts=history.trained_prompts)
    if not lineage and (adapter := Path(model, ADAPTER_FILE)).is_file():  # It was made elsewhere.
        with suppress(ValueError, KeyError, TypeError):  # That is reported as it is loaded.
            base = json.loads(adapter.read_bytes())["base_model_name_or_path"]
            return History(frozenset(read_lineage(base).get("trained_on", ())))
    return History(frozenset(lineage.get("trained_on", ())))


def keys_in_memory(model: Any) -> frozenset[str]:
    """What a model object was trained on: by the files that it came from, and by `remember`."""
    stored = model_history(model.name_or_path).trained_on if model.name_or_path else frozenset()
    return stored.union(getattr(model, _REMEMBERED, ()))


def remember(model: Any, run: RunFolder) -> None:
    """Notes on a model object, below any adapter, that it now has this run's weights."""
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    setattr(base, _REMEMBERED, run_history(run).trained_on)


def run_history(run: RunFolder) -> History:
    if lineage := read_lineage(run.path):
        trained_on, held_out, evaluated = (frozenset(lineage[name]) for name in _RUN_KEYS)
        history = History(trained_on, held_out, evaluated)
    else:
        start = run.trained_config().model
        is_inside = Path(start).parent == run.path.absolute()
        history = migrate.recover_history(run, History() if is_inside else model_history(start))
    if hashes := (run.info() or {}).get(migrate.FORMER_HASHES):
        return replace(history, former_key=migrate.former_key, former_hashes=hashes.items())
    return history
