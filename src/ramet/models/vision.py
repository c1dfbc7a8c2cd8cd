"""Runs a model's vision tower, and gives its features to the language model.

Nothing here knows a family. The stock model is run on a picture alone, and is stopped where it
calls its language model. What it passes there is kept, and is put into later calls for any row that
has the picture. `enable_pictures` sees to it that this gives the stock model's results.
"""

from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ramet.config.run import VisionConfig
from ramet.errors import UsageError
from ramet.models.attention import BothWays, Placed
from ramet.models.device import GIGABYTE, upload
from ramet.models.layers import has_other_media
from ramet.models.processor import Processor
from ramet.pictures import PictureToken, find_pictures
from ramet.types import Tokens


@dataclass(frozen=True, slots=True)
class Features:
    """What a model passes to its language model for one picture."""

    embeddings: Tensor
    """[tokens, hidden_size]."""
    by_layer: dict[str, list[Tensor]]
    """Arguments with more of the same, such as Qwen3-VL adds to its first layers."""
    masks: tuple[str, ...]
    """The arguments that say which tokens are of a picture."""
    offsets: Tensor | None
    """If positions have axes: [axes, places], what is added to them from its first token on.

    The last place stands for all the text that follows the picture."""

    @property
    def nbytes(self) -> int:
        return self.embeddings.nbytes * (1 + sum(map(len, self.by_layer.values())))


class _ReachedDecoderError(Exception):
    pass


class Vision:
    """How a policy reads pictures. Its copies share this, and so a frozen tower's features."""

    def __init__(self, processor: Processor, *, trains_tower: bool, cache_bytes: int) -> None:
        self.processor, self.trains_tower = processor, trains_tower
        self.both_ways: BothWays = "never"
        self.type_arguments: tuple[str, ...] = ()
        """Those by which the stock model's own attention knows the tokens of a picture."""
        self.has_axes = False
        """Whether positions have several axes, on which a picture is shorter than its tokens."""
        self.refusal = ""
        """Why the model cannot be given a picture, if it cannot."""
        self.num_encoded = 0
        self._cache: OrderedDict[int, Features] = OrderedDict()
        self._cache_bytes, self._held_bytes = cache_bytes, 0

    @classmethod
    def of(cls, processor: Processor | None, config: VisionConfig) -> "Vision | None":
        cache_bytes, trains_tower = int(config.cache_gb * GIGABYTE), config.tower == "trained"
        return (
            cls(processor, trains_tower=trains_tower, cache_bytes=cache_bytes)
            if processor
            else None
        )

    def __deepcopy__(self, memo: object) -> "Vision":
        return self

    def forget(self) -> None:
        self._cache.clear()
        self._held_bytes = 0

    def features(self, model: Any, token: PictureToken) -> Features:
        """A trained tower's are kept only for the engine, which forgets them with its weights."""
        if self.trains_tower and not torch.is_inference_mode_enabled():
            return self._encode(model, token, keeps=False)
        key = int(token)
        if key not in self._cache:
            # Without autocast, so that the engine and the learner would compute the same.
            with torch.no_grad(), torch.autocast(model.device.type, enabled=False):
                self._cache[key] = self._encode(model, token, keeps=True)
            self._held_bytes += self._cache[key].nbytes
        self._cache.move_to_end(key)
        while self._held_bytes > self._cache_bytes and len(self._cache) > 1:
            self._held_bytes -= self._cache.popitem(last=False)[1].nbytes
        return self._cache[key]

    def position_shift(self, model: Any, tokens: Tokens) -> int:
        """What the pictures among these tokens add to the position of any later token."""
        offsets = (self.features(model, token).offsets for token, _ in find_pictures(tokens))
        return sum(int(each[-1, -1]) for each in offsets if each is not None)

    @contextmanager
    def showing(
        self, model: Any, pictures: Sequence[Placed], token_ids: Tensor, positions: Tensor | None
    ) -> Iterator[dict[str, Tensor]]:
        """Gives the arguments for the model's next call, which then reads these pictures."""
        features = [self.features(model, placed.token) for placed in pictures]
        device, is_picture = token_ids.device, token_ids < 0
        places = upload(torch.tensor([i for placed in pictures for i in placed.places]), device)

        def joined(parts: Sequence[Tensor], like: Tensor) -> Tensor:
            return torch.cat([part.to(device, like.dtype) for part in parts])

        def add_features(_: nn.Module, arguments: Any, keywords: dict[str, Any]) -> Any:
            hook.remove()  # `generate` goes on to call the model for each token.
            text = keywords["inputs_embeds"]
            rows = joined([each.embeddings for each in features], text)
            added: dict[str, Any] = dict.fromkeys(features[0].masks, is_picture)
            added["inputs_embeds"] = text.flatten(0, 1).index_copy(0, places, rows).view_as(text)
            for name in features[0].by_layer:
                layers = zip(*(each.by_layer[name] for each in features), strict=True)
                added[name] = [joined(parts, text) for parts in layers]
            return arguments, keywords | added

        arguments = {"input_ids": token_ids.masked_fill(is_picture, self.processor.feature_token)}
        arguments |= dict.fromkeys(self.type_arguments, is_picture.long())
        if self.has_axes:
            offsets = upload(_position_offsets(pictures, features, token_ids.numel()), device)
            if positions is None:
                positions = torch.arange(token_ids.shape[1], device=device)
            arguments["position_ids"] = positions + offsets.view(-1, *token_ids.shape)
        with model.get_decoder().register_forward_pre_hook(add_features, with_kwargs=True) as hook:
            yield arguments

    def _encode(self, model: Any, token: PictureToken, *, keeps: bool) -> Features:
        """Each picture is encoded alone, so that its rounding depends on no other."""
        if self.refusal:
            raise UsageError(self.refusal)
        processor = self.processor
        inputs = processor.inputs([token.picture.open()], f"{processor.image_token}.")
        is_picture = inputs["input_ids"] == processor.feature_token
        places = is_picture[0].nonzero().flatten()
        if len(places) != token.num_tokens:
            raise UsageError(
                f"{model.name_or_path} reads a picture as {len(places)} tokens, and its prompt has "
                f"{token.num_tokens}. A teacher needs a processor like the student's."
            )
        passed = _decoder_arguments(model, inputs)
        self.num_encoded += 1
        device = "cpu" if keeps else model.device
        # Kept in the tower's type. The learner's embeddings are in fp32, and the engine's are not.
        dtype = tower_weights(model)[0].dtype
        by_layer = {
            name: [part.to(device) for part in value]
            for name, value in passed.items()
            if isinstance(value, list | tuple) and value and isinstance(value[0], Tensor)
        }
        masks = tuple(
            name
            for name, value in passed.items()
            if isinstance(value, Tensor) and value.dtype == torch.bool and value.ndim == 2
        )
        offsets, positions = None, passed.get("position_ids")
        if positions is not None and positions.ndim == 3:
            offsets = positions[:, 0].cpu() - torch.arange(is_picture.numel())
            offsets = offsets[:, places[0] : places[-1] + 2]
        return Features(
            passed["inputs_embeds"][0, places].to(device, dtype), by_layer, masks, offsets
        )


def _decoder_arguments(model: Any, inputs: dict[str, Any]) -> dict[str, Any]:
    def stop(_: nn.Module, __: Any, keywords: dict[str, Any]) -> None:
        raise _ReachedDecoderError(keywords)

    on_device = {k: v.to(model.device) if isinstance(v, Tensor) else v for k, v in inputs.items()}
    with model.get_decoder().register_forward_pre_hook(stop, with_kwargs=True):
        try:
            model.base_model(**on_device, use_cache=False)
        except _ReachedDecoderError as reached:
            return dict(reached.args[0])
    raise RuntimeError("the model does not call its language model")


def _position_offsets(
    pictures: Sequence[Placed], features: Sequence[Features], size: int
) -> Tensor:
    """[axes, tokens]."""
    each = [one.offsets for one in features if one.offsets is not None]
    total = each[0].new_zeros(len(each[0]), size)
    for placed, offsets in zip(pictures, each, strict=True):
        first, after = placed.places[0], placed.places[-1] + 1
        total[:, first:after] += offsets[:, :-1]
        total[:, after : placed.end] += offsets[:, -1:]
    return total


def tower_modules(model: Any) -> dict[str, nn.Module]:
    """By name, those beside the language model and its head. A model for text has none."""
    if not has_other_media(model.config):
        return {}
    language = {*model.get_decoder().modules(), *model.get_output_embeddings().modules()}
    return {
        name: module
        for name, module in model.named_modules()
        if module not in language and language.isdisjoint(module.modules())
    }


def tower_weights(model: Any) -> list[nn.Parameter]:
    """Of the tower, and of what joins it to the language model."""
    if not has_other_media(model.config):
        return []
    language = {*model.get_decoder().parameters(), *model.get_output_embeddings().parameters()}
    return [weight for weight in model.parameters() if weight not in language]
