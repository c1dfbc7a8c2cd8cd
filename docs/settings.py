"""Prints docs/settings.md from the settings' own descriptions. `make format` runs it."""

from itertools import groupby

from ramet.cli.overrides import format_value, section_summary
from ramet.config.load import FIELDS, describe

INTRODUCTION = """\
# Settings

Settings are the defaults, then a recipe or TOML file, then flags. `[rollout] max_tokens = 64` in a
file is `--rollout.max-tokens 64` or `--rollout.max_tokens=64` as a flag. An unknown key or a wrong
value exits with status 2 before a model loads.

| Kind | As a flag |
|---|---|
| A list | `--eval.k 1,4`, `--eval.k 1 4` or `--eval.k '[1, 4]'` |
| A table | `--task.weights.format 0.5`, `--task.weights format=0.5`, or inline TOML or JSON |

A relative path in a file is looked for beside that file, then in the current folder. A setting
left at `auto` is stored so in the run's `config.toml`, and `run.json` has what it became.

This page is generated from `src/ramet/config/` by `make format`."""

print(INTRODUCTION)
for section, keys in groupby(FIELDS, lambda key: key.rpartition(".")[0]):
    print(f"\n## {f'[{section}]' if section else 'Top level'}\n\n{section_summary(section)}\n")
    print("| Setting | Default | Meaning |\n|---|---|---|")
    for key in keys:
        meaning = describe(FIELDS[key]).replace("<", "&lt;").replace("|", r"\|")
        print(f"| `{key}` | `{format_value(FIELDS[key].default)}` | {meaning} |")
