"""A model's files under the names and in the shapes that the model has, without reading them."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from ramet.models.weights import StoredWeight

STACKING = ([("MergeModulelist", 0)], [("MergeModulelist", 0), ("Concatenate", 1)])
"""transformers' operations, with their dimensions, that make one weight of a layer's experts."""


@dataclass(frozen=True, slots=True)
class Stacked:
    """A weight whose rows are experts, from files that have separate tensors for each."""

    experts: Sequence[Sequence[StoredWeight]]
    """For each expert, the matrices that are joined into its own, such as its gate and its up."""

    @property
    def shape(self) -> tuple[int, ...]:
        first = self.experts[0]
        return len(self.experts), sum(part.shape[0] for part in first), *first[0].shape[1:]

    def __getitem__(self, index: Any) -> Tensor:
        wanted = self.experts if index is ... else self.experts[index]
        rows = [torch.cat([part[...] for part in parts]) for parts in wanted]
        return torch.stack(rows) if rows else torch.empty(0, *self.shape[1:])


def converted(model: Any, stored: Mapping[str, StoredWeight]) -> dict[str, StoredWeight] | None:
    """None if the files need more than renaming and the stacking of experts."""
    renamings, converters = _by_kind(get_model_conversion_mapping(model))
    for converter in converters:
        operations = [(type(op).__name__, getattr(op, "dim", None)) for op in converter.operations]
        if operations not in STACKING:
            return None
    patterns = [pattern for converter in converters for pattern in converter.source_patterns]
    model_names = model.state_dict().keys()
    weights: dict[str, StoredWeight] = {}
    pieces: dict[str, dict[str, list[StoredWeight]]] = defaultdict(lambda: defaultdict(list))
    for key in sorted(stored, key=dot_natural_key):
        name, pattern = rename_source_key(key, renamings, converters)
        if key in model_names or pattern is None:
            weights[key if key in model_names else name] = stored[key]
        else:
            pieces[name][pattern].append(stored[key])
    for name, by_pattern in pieces.items():
        columns = [by_pattern[pattern] for pattern in sorted(by_pattern, key=patterns.index)]
        if len({(len(column), *part.shape) for column in columns for part in column}) > 1:
            return None
        weights[name] = Stacked(list(zip(*columns, strict=True)))
    return weights


def keep_stored_names(model: Any, names: Iterable[str]) -> None:
    """Has the model saved under the names that its files use, as `from_pretrained` would."""
    transforms = get_model_conversion_mapping(model)
    renamings, converters = _by_kind(transforms)
    for name in names:
        rename_source_key(name, renamings, converters)
    model._weight_conversions = [step for step in transforms if step.was_used()]


def separate_matrices(model: Any) -> list[str]:
    """What files that have separate tensors for each expert call them, such as gate_proj."""
    _, converters = _by_kind(get_model_conversion_mapping(model))
    patterns = (pattern for converter in converters for pattern in converter.source_patterns)
    return [match[1] for pattern in patterns if (match := re.search(r"\*\.(\w+)\.weight", pattern))]


def _by_kind(transforms: Sequence[Any]) -> tuple[list[WeightRenaming], list[WeightConverter]]:
    renamings = [step for step in transforms if isinstance(step, WeightRenaming)]
    return renamings, [step for step in transforms if isinstance(step, WeightConverter)]
