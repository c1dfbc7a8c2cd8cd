"""Count the shapes of one kind in a picture. The pictures are drawn here, so none is downloaded."""

import math
import random
import re
from collections.abc import Iterable, Sequence
from functools import partial
from types import MappingProxyType
from typing import TYPE_CHECKING, Annotated, NamedTuple

from pydantic import Field

from ramet.config.fields import OneOrMore, Section
from ramet.config.task import TaskConfig
from ramet.pictures import Picture
from ramet.tasks.base import Task, Traits, read_options
from ramet.tasks.cells import question_text, whole_number
from ramet.tasks.parsing import after_thinking
from ramet.tasks.qa import verdict
from ramet.types import Row, Verdict

if TYPE_CHECKING:
    from PIL.Image import Image

SIDE, RADII, GAP = 512, (22, 34), 10
"""In pixels."""
COLOURS = {"red": (220, 40, 40), "blue": (40, 80, 220), "green": (40, 160, 70)}
CORNERS = {"circle": 0, "square": 4, "triangle": 3}
MOST_OTHERS = 6
WORDS = "zero one two three four five six seven eight nine ten eleven twelve".split()  # noqa: SIM905
_NUMBER = re.compile(rf"\d{{1,9}}|\b(?:{'|'.join(WORDS)})\b")
Level = Annotated[int, Field(ge=1, le=3)]


class ShapesOptions(Section):
    """The task.options of `shapes`. docs/pictures.md explains them."""

    count: Annotated[int, Field(ge=1, le=10**5)] = 1800
    levels: Annotated[list[Level], OneOrMore, Field(min_length=1)] = Field(default=[1, 2, 3])
    most: Annotated[int, Field(ge=2, le=12)] = 6
    blank: bool = False


class Shape(NamedTuple):
    colour: str
    kind: str
    x: int
    y: int
    radius: int


class Shapes(Task):
    """The wanted shapes are alone at level 1. At level 2, the others differ from them in both
    colour and kind, and at level 3 in only one of the two."""

    weights = MappingProxyType({"accuracy": 1.0, "format": 0.0})
    traits = Traits(
        built_in=True, columns=("question", "answer"), settings=("options",), ability="other"
    )

    def __init__(self, config: TaskConfig) -> None:
        super().__init__(config)
        self._options = read_options(ShapesOptions, config, "shapes")

    def problems(self) -> Iterable[Row]:
        """Each level has every answer equally often, whatever is asked for."""
        options, rng = self._options, random.Random(f"shapes/{self.config.seed}")
        for index in range(options.count):
            turn, answer = divmod(index, options.most)
            level = options.levels[turn % len(options.levels)]
            colour, kind = rng.choice([*COLOURS]), rng.choice([*CORNERS])
            shapes = _scene(rng, (colour, kind), answer + 1, level)
            # A blank picture has one speck, or all would be one problem and none could be held out.
            draw = partial(_draw, [], index) if options.blank else partial(_draw, shapes)
            yield {
                "question": f"How many {colour} {kind}s are there?",
                "image": Picture.of(draw),
                "answer": answer + 1,
                "level": level,
            }

    def read(self, row: Row) -> Row:
        return {**row, "answer": whole_number("answer", row["answer"])}

    def prompt(self, problem: Row) -> str:
        return f"{question_text(problem)} Answer with a number."

    def solution(self, problem: Row) -> str:
        return f" {problem['answer']}."

    def grade(self, response: str, problem: Row) -> Verdict:
        """A response that names several numbers has no answer."""
        found = _NUMBER.findall(after_thinking(response).lower())
        numbers = {WORDS.index(text) if text in WORDS else int(text) for text in found}
        answer = numbers.pop() if len(numbers) == 1 else None
        return verdict(
            None if answer is None else str(answer),
            valid=answer is not None,
            correct=answer == problem["answer"],
            wanted="one number",
        )

    def category(self, problem: Row) -> str | None:
        return str(problem["level"]) if "level" in problem else None


def _scene(rng: random.Random, wanted: tuple[str, str], count: int, level: int) -> list[Shape]:
    """How many others there are says nothing of the count."""
    others = [
        (colour, kind)
        for colour in COLOURS
        for kind in CORNERS
        if (colour == wanted[0]) + (kind == wanted[1]) == level - 2
    ]
    looks = [wanted] * count + (
        rng.choices(others, k=rng.randint(1, MOST_OTHERS)) if others else []
    )
    rng.shuffle(looks)
    shapes: list[Shape] = []
    while len(shapes) < len(looks):
        radius = rng.randint(*RADII)
        x, y = (rng.randint(radius + GAP, SIDE - radius - GAP) for _ in range(2))
        if all(math.hypot(x - s.x, y - s.y) > radius + s.radius + GAP for s in shapes):
            shapes.append(Shape(*looks[len(shapes)], x, y, radius))
    return shapes


def _draw(shapes: Sequence[Shape], speck: int | None = None) -> "Image":
    from PIL import Image, ImageDraw

    image = Image.new("RGB", (SIDE, SIDE), "white")
    pen = ImageDraw.Draw(image)
    for colour, kind, x, y, radius in shapes:
        if CORNERS[kind]:
            pen.regular_polygon((x, y, radius), CORNERS[kind], fill=COLOURS[colour])
        else:
            pen.circle((x, y), radius, fill=COLOURS[colour])
    if speck is not None:
        image.putpixel(divmod(speck, SIDE), (254, 255, 255))
    return image
