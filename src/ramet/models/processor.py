"""A model's own processor, which makes a picture into tokens and into the tower's inputs."""

import math
import random
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from ramet.errors import UsageError, first_line, suggestion
from ramet.pictures import Picture, PictureToken
from ramet.types import Tokens

FILES = ("processor_config.json", "preprocessor_config.json")
"""A model that has a processor has one of these."""
TRIAL_SIZES = ((140, 28), (28, 112))
"""Narrow, so that a processor splits them into few tiles."""


class Expansion(NamedTuple):
    """What a processor makes of a picture of some size."""

    text: str
    num_tokens: int
    num_features: int
    """How many of the tokens are the tower's. The others mark its start, its tiles and its end."""
    num_pixels: int


class Processor:
    """The tokens of a picture depend only on its size, so a prompt is made without its pixels."""

    def __init__(self, stock: Any, feature_token: int, arguments: Mapping[str, Any]) -> None:
        self.stock, self.arguments = stock, dict(arguments)
        self.image_token = str(stock.image_token)
        """What a chat template writes for a picture."""
        self.feature_token = feature_token
        """The id at whose places the model reads the tower's features."""
        self._expansion = lru_cache(maxsize=4096)(self._expand)

    def inputs(self, images: Sequence[Any], text: str) -> dict[str, Any]:
        """The model's arguments, for a text with an `image_token` for each of Pillow's images."""
        options = {"add_special_tokens": False, "return_tensors": "pt"}
        try:
            return dict(self.stock(text=[text], images=[list(images)], **options))
        except Exception as error:  # Each processor has limits of its own, as on the aspect ratio.
            sizes = " and ".join(f"{image.width} by {image.height}" for image in images)
            raise UsageError(
                f"The model's processor refuses a picture of {sizes} pixels ({first_line(error)}). "
                "Check the picture and vision.processor_args."
            ) from error

    def expanded(self, text: str, pictures: Sequence[Picture]) -> str:
        """With each `image_token` replaced by all that the processor writes for its picture."""
        first, *rest = text.split(self.image_token)
        if len(rest) != len(pictures):
            raise UsageError(
                f"The prompt has {len(pictures)} pictures, and the chat template shows "
                f"{len(rest)}. Put pictures in the user's messages."
            )
        pairs = zip(pictures, rest, strict=True)
        return first + "".join(self._expansion(p.size).text + after for p, after in pairs)

    def with_pictures(self, tokens: Tokens, pictures: Sequence[Picture]) -> Tokens:
        """The tokens of an `expanded` text, with the pictures' own for each `feature_token`."""
        own = [
            PictureToken(picture, self._expansion(picture.size).num_features)
            for picture in pictures
        ]
        waiting = [token for token in reversed(own) for _ in range(token.num_tokens)]
        if tokens.count(self.feature_token) != len(waiting):
            raise UsageError("The tokenizer does not keep a picture's tokens. Use the model's own.")
        if tokens[-1] == self.feature_token:
            raise UsageError("A prompt ends with a picture. Put some text after it.")
        return tuple(waiting.pop() if token == self.feature_token else token for token in tokens)

    def most_tokens(self, picture: Picture) -> int:
        """No fewer than it takes. Most processors can tell that much sooner than the tokens."""
        count = getattr(self.stock, "_get_num_multimodal_tokens", None)
        try:
            return 2 * int(count(image_sizes=[picture.size[::-1]]).num_image_tokens[0]) + 64  # type: ignore[misc]
        except Exception:
            return self.num_tokens(picture)

    def num_tokens(self, picture: Picture) -> int:
        return self._expansion(picture.size).num_tokens

    def num_pixels(self, picture: Picture) -> int:
        """Of all that the tower reads of it, once it has been resized and split."""
        return self._expansion(picture.size).num_pixels

    def trial_prompt(self, num_pictures: int) -> tuple[Tokens, dict[str, Any]]:
        """With one or two pictures of noise: its tokens, and the stock model's arguments."""
        from PIL import Image

        rng, sizes = random.Random(0), TRIAL_SIZES[:num_pictures]
        images = [
            Image.frombytes("RGB", size, rng.randbytes(3 * math.prod(size))) for size in sizes
        ]
        inputs = self.inputs(images, f"a{self.image_token}" * num_pictures + "b c")
        tokens = tuple(inputs["input_ids"][0].tolist())
        return self.with_pictures(tokens, [*map(Picture.of, images)]), inputs

    def _expand(self, size: tuple[int, int]) -> Expansion:
        from PIL import Image

        inputs = self.inputs([Image.new("RGB", size, "white")], self.image_token)
        tokens = inputs["input_ids"][0].tolist()
        text = self.stock.tokenizer.decode(tokens, clean_up_tokenization_spaces=False)
        num_values = sum(x.numel() for name, x in inputs.items() if name.endswith("pixel_values"))
        return Expansion(text, len(tokens), tokens.count(self.feature_token), num_values // 3)


def load_processor(
    name: str, config: Any, arguments: Mapping[str, Any], *, trusted: bool
) -> Processor:
    """`arguments` become the processor's own settings, so that it is saved with them."""
    from transformers import AutoProcessor

    given, arguments = arguments, {key: value for key, value in arguments.items() if "." not in key}
    for key in given.keys() - arguments.keys():  # As from the flag for size.longest_edge.
        table, _, entry = key.partition(".")
        arguments[table] = {**arguments.get(table, {}), entry: given[key]}
    load: Any = AutoProcessor.from_pretrained
    try:
        stock = load(name, trust_remote_code=trusted, **arguments)
    except (ImportError, ValueError) as error:
        if "torchvision" not in str(error).lower():
            raise
        raise UsageError(
            f"The processor of {name} needs torchvision. Install the one for your torch."
        ) from error
    feature_token = getattr(config, "image_token_id", None)
    if feature_token is None or getattr(stock, "image_token", None) is None:
        raise UsageError(f"{name} has no token for pictures. Choose another model.")
    known = {*stock.image_processor.to_dict(), *stock.image_processor.valid_kwargs.__annotations__}
    if unknown := min(arguments.keys() - known, default=None):
        raise UsageError(
            f"vision.processor_args has {unknown!r}, which is no setting of the model's processor."
            f"{suggestion(unknown, known)} Correct it or remove it."
        )
    return Processor(stock, feature_token, arguments)
