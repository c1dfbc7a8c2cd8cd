"""Builds a Config from defaults, a recipe or TOML file, and overrides; and writes one back."""

import json
import logging
import os
import re
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import tomli_w
from pydantic import ValidationError
from pydantic.fields import FieldInfo

from ramet.config import Config
from ramet.config.algorithm import SELF_TEACHERS
from ramet.config.fields import Role, Section
from ramet.config.judge import JUDGE, LOCAL
from ramet.config.run import SCRATCH
from ramet.config.task import MixedTaskConfig, as_sets
from ramet.errors import UsageError, naming, suggestion
from ramet.execution.user_code import is_code
from ramet.types import ONLY_TASK
from ramet.utils.redact import holds_credential

log = logging.getLogger(__name__)

RECIPES = Path(__file__).parents[1] / "recipes"
STUDIES = RECIPES / "studies"
OTHER_NAMES = {
    "model": "model_name model_name_or_path",
    "out": "output_dir",
    "steps": "max_steps total_training_steps",
    "epochs": "num_train_epochs total_epochs",
    "task.train": "dataset dataset_name train_files",
    "rollout.prompts": "batch_size train_batch_size per_device_train_batch_size",
    "rollout.samples": "num_generations n group_size",
    "rollout.max_tokens": "max_completion_length max_response_length max_new_tokens",
    "rollout.max_prompt_tokens": "max_prompt_length",
    "algorithm.kl": "beta kl_coef kl_loss_coef",
    "algorithm.entropy": "entropy_coeff entropy_coef",
    "optim.lr": "learning_rate",
    "optim.warmup": "warmup_steps lr_warmup_steps",
    "optim.activation_checkpointing": "gradient_checkpointing",
    "lora.rank": "r lora_r lora_rank",
    "eval.every": "eval_steps test_freq",
    "checkpoint.every": "save_steps save_freq",
    "log.to": "report_to logger",
}
"""What TRL and verl call a setting, for the message that says there is none of that name."""
Source = Config | Mapping[str, Any] | str | os.PathLike[str] | None


def _walk(section: type[Section], prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Each setting and section, by its full key."""
    for name, field in section.model_fields.items():
        yield prefix + name, field
        if isinstance(field.default, Section):
            yield from _walk(type(field.default), f"{prefix}{name}.")


SECTIONS = {key for key, field in _walk(Config) if isinstance(field.default, Section)}
FIELDS = {key: field for key, field in _walk(Config) if key not in SECTIONS}
MIXED_FIELDS = {key: field for key, field in _walk(MixedTaskConfig, "task.") if key not in SECTIONS}
"""The keys of [tasks.NAME], as `general_key` spells them."""
_IN_MIX = re.compile(r"tasks\.([^.]+)")


def settings_with(role: Role) -> tuple[str, ...]:
    marked = tuple(f"{key}." for key, field in _walk(Config) if role in field.metadata)
    return tuple(key for key in FIELDS if f"{key}.".startswith(marked))


CODE = settings_with(Role.CODE)
LOCATIONS = (*CODE, *settings_with(Role.PATH))


def general_key(key: str) -> str:
    """tasks.NAME.KEY is a setting of the same kind as task.KEY."""
    return _IN_MIX.sub("task", key, count=1) if key.startswith("tasks.") else key


def field_of(key: str) -> FieldInfo | None:
    return MIXED_FIELDS.get(general_key(key)) if key.startswith("tasks.") else FIELDS.get(key)


def task_key(task: str, key: str) -> str:
    """The full name of one task's setting, from its `general_key`."""
    return key.replace("task.", f"tasks.{task}.", 1) if task else key


def every_value(config: Config) -> dict[str, Any]:
    """The settings in force, by their full key. A task of a mix has those it takes from [task]."""
    tables = {name: table.model_dump() for name, table in config.task_configs().items()}
    return flatten(config.model_dump() | {"task": tables.pop(ONLY_TASK, {}), "tasks": tables})


def code_specs(config: Config) -> dict[str, list[str]]:
    """Each file.py:name or module:name that the settings hold, under its setting."""
    values = {key: value for key, value in every_value(config).items() if general_key(key) in CODE}
    listed = {key: [value] if isinstance(value, str) else value for key, value in values.items()}
    return {key: code for key, specs in listed.items() if (code := [*filter(is_code, specs)])}


def load_config(source: Source = None, overrides: Mapping[str, Any] | None = None) -> Config:
    """Builds a `Config` from the defaults, then `source`, then `overrides`.

    Args:
        source: The name of a recipe, a TOML file, a `Config` or a dict of settings.
        overrides: Settings by nested or dotted keys.

    Examples:
        >>> ramet.load_config("quickstart", {"optim.lr": 1e-5}).optim.lr
        1e-05
    """
    if isinstance(source, Mapping):
        source = load_config(None, source)
    if isinstance(source, Config):
        values = flatten(source.model_dump())
    else:
        values = {} if source is None else _read(os.fspath(source))
    later = flatten(overrides or {})
    _check_length(later)
    if source in recipe_names() and later.get("task.name") not in (None, values.get("task.name")):
        for key in ("task.train", "task.eval", "task.split"):  # Its data is for its own task.
            values.pop(key, None)
    adds_adapter = later.get("lora.rank") not in (None, 0, "auto") and "lora.rank" not in values
    if source in recipe_names() and adds_adapter:  # Its rates are for training all the weights.
        values |= {k: round(10 * v, 12) for k, v in values.items() if k.endswith(".lr")}
    if "steps" in later:
        values.pop("epochs", None)
    for key, value in later.items():
        earlier = values.get(key)
        mergeable = isinstance(earlier, Mapping) and isinstance(value, Mapping)
        values[key] = {**values[key], **value} if mergeable else value
    for key, value in values.items():
        if not _is_storable(value):
            raise UsageError(f"{key} has bytes that are not UTF-8 text, or is nested too deeply.")
        if holds_credential(key, value):
            raise UsageError(
                f"{key} seems to hold a key or a password, and settings are saved with the run. "
                "Put it in an environment variable, and read it from there in your own code."
            )
    try:
        return Config.model_validate(_nested(values))
    except ValidationError as error:
        raise UsageError(_explain(error)) from None


def recipe_names(recipes: Path = RECIPES) -> list[str]:
    return sorted(path.stem for path in recipes.glob("*.toml"))


def to_toml(config: Config) -> str:
    return tomli_w.dumps(stored_values(config))


def stored_values(config: Config) -> dict[str, Any]:
    values = config.model_dump()
    del values["steps" if config.epochs else "epochs"]
    return values


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested or dotted settings by their full key. One that does not exist is an error."""
    flat: dict[str, Any] = {}
    for name, value in values.items():
        if prefix + name == "rollout.reuse_gb":  # A stored run's config.toml may hold these.
            continue
        if prefix + name == "task.split" and value == "classic":
            value = "file_order"
        if prefix + name == "kernels" and value == "cpp":
            value = "auto"
        key, entry = split_key(prefix + name)
        if prefix == "tasks." and "." not in name and isinstance(value, Mapping):
            value = value or {"weight": 1.0}  # Or a table without keys would vanish.
        if key == "eval.sets" and entry is None:
            value = as_sets(value)
        if key != "tasks" and general_key(key) not in SECTIONS:
            flat[key] = value if entry is None else {**flat.get(key, {}), entry: value}
        elif isinstance(value, Mapping):
            flat |= flatten(value, f"{key}.")
        else:
            section = "tasks.NAME" if key == "tasks" else key
            start = f"{general_key(section)}."
            first = next(field.removeprefix(start) for field in FIELDS if field.startswith(start))
            raise UsageError(
                f"{key} is a section, not a setting. Give one of its keys: {section}.{first}."
            )
    return flat


def split_key(text: str) -> tuple[str, str | None]:
    """The setting or section that `text` names, and the entry if it reaches into a table."""
    key, fields, sections = text.replace("-", "_"), FIELDS, SECTIONS
    if in_mix := _IN_MIX.match(text):  # A task's name keeps its hyphens.
        key = in_mix[0] + key[in_mix.end() :]
        fields = {task_key(in_mix[1], name): field for name, field in MIXED_FIELDS.items()}
        sections = {name.rpartition(".")[0] for name in fields}
    if key in fields or key in sections:
        return key, None
    for table, field in fields.items():
        if isinstance(field.default, dict) and key.startswith(f"{table}."):
            return table, text[len(table) + 1 :]
    hint = suggestion(key, fields) or suggestion(key, sections)
    name = key.rpartition(".")[2]
    meant = [field for field, others in OTHER_NAMES.items() if name in others.split()]
    if "." not in key or not hint:  # As in --lr, which lacks its section.
        meant += [field for field in fields | FIELDS if field.endswith(f".{name}")]
    hint = f" Did you mean {meant[0]!r}?" if meant else hint
    raise UsageError(f"There is no setting {text!r}.{hint} `ramet train --help` lists them all.")


def is_location(key: str, values: Mapping[str, Any]) -> bool:
    """Whether the setting can name a file here. An endpoint's model is only a name."""
    is_remote = key == "judge.model" and values.get("judge.base_url", "") not in ("", LOCAL)
    return general_key(key) in LOCATIONS and not is_remote


def anchor_paths(values: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """Makes absolute each location that exists in `folder`. A Hub name stays as it is."""

    def anchor(key: str, value: Any) -> Any:
        if isinstance(value, list):
            return [anchor(key, item) for item in value]
        if isinstance(value, dict):
            return {name: anchor(key, item) for name, item in value.items()}
        if not isinstance(value, str) or value in ("", "auto"):
            return value
        if key == "task.reward" and value == JUDGE:  # Unless it can only mean a reward model.
            is_model = (folder / value / "config.json").is_file() and not values.get("judge.model")
            return os.path.abspath(folder / value) if is_model else value
        if key in ("model", "teacher.model") and value.startswith(SCRATCH):
            return value
        if key == "teacher.model" and value in SELF_TEACHERS:
            return value
        if key == "task.reward" and ":" not in value and (folder / value).expanduser().is_dir():
            return os.path.abspath(folder / os.path.expanduser(value))
        if key in CODE and is_code(value) and ".py:" not in value:  # It may be the user's module.
            module, _, name = value.rpartition(":")
            files = (folder / f"{module.replace('.', '/')}{end}.py" for end in ("", "/__init__"))
            return next((f"{os.path.abspath(f)}:{name}" for f in files if f.is_file()), value)
        # A function's name may follow a file, and a subset or a split may follow a folder.
        path, colon, name = value.rpartition(":") if key in CODE else (value, "", "")
        if key not in CODE and not os.path.exists(folder / os.path.expanduser(value)):
            path, colon, name = value.partition(":")
        target = folder / os.path.expanduser(path)
        return os.path.abspath(target) + colon + name if path and os.path.exists(target) else value

    return {
        key: anchor(general_key(key), value) if is_location(key, values) else value
        for key, value in values.items()
    }


def read_toml(source: str, recipes: Path = RECIPES) -> tuple[dict[str, Any], Path | None]:
    """A recipe or a file. With it, the folder that a file's relative paths start from."""
    names = recipe_names(recipes)
    path = recipes / f"{source}.toml" if source in names else Path(source)
    if not path.is_file():
        raise UsageError(
            f"{source!r} is neither a TOML file nor a recipe.{suggestion(source, names)} "
            f"The recipes are: {', '.join(names)}."
        )
    try:
        values = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise UsageError(f"{path}: {error}") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid TOML in UTF-8: {error}.") from None
    return values, None if source in names else path.parent


def _read(source: str) -> dict[str, Any]:
    nested, folder = read_toml(source)
    if not nested:
        log.warning("%s holds no settings, so the defaults are used.", source)
    if "arms" in nested:
        raise UsageError(f"{source} has arms, so it is a study. Run it with `ramet study`.")
    return file_settings(nested, folder, source)


def file_settings(nested: Mapping[str, Any], folder: Path | None, where: str) -> dict[str, Any]:
    """A table of a recipe or of a file in `folder`, by full keys and with its paths anchored."""
    with naming(where):
        values = flatten(nested)
        _check_length(values)
    return values if folder is None else anchor_paths(values, folder)


def _is_storable(value: Any) -> bool:
    try:
        json.dumps(value, ensure_ascii=False, default=str, skipkeys=True).encode()
    except (ValueError, RecursionError):
        return False
    return True


def _check_length(values: Mapping[str, Any]) -> None:
    if "steps" in values and values.get("epochs"):
        raise UsageError("Both steps and epochs are given. Keep one of them.")


def _nested(flat: Mapping[str, Any]) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for key, value in flat.items():
        *sections, name = key.split(".")
        table = nested
        for section in sections:
            table = table.setdefault(section, {})
        table[name] = value
    return nested


def _explain(error: ValidationError) -> str:
    """One sentence on the first wrong value. A union reports each of its members apart."""

    def key_of(location: tuple[int | str, ...]) -> str | None:
        keys = (".".join(map(str, location[:n])) for n in range(1, len(location) + 1))
        return next((key for key in keys if key != "tasks" and field_of(key)), None)

    first = error.errors()[0]
    key = key_of(first["loc"])
    if key is None or (field := field_of(key)) is None:
        return first["msg"].removeprefix("Value error, ")
    messages = [detail["msg"] for detail in error.errors() if key_of(detail["loc"]) == key]
    wanted = " or ".join(dict.fromkeys(text.split(" should ", 1)[-1] for text in messages))
    return f"{key} cannot be {first['input']!r}: it should {wanted}. ({describe(field)})"


def describe(field: FieldInfo) -> str:
    return " ".join((field.description or "").split())
