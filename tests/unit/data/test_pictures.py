"""A row's pictures, in the forms that users store them in."""

import base64
import io
import json
import os
import pickle
import threading
import tracemalloc
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers.pictures import noise
from helpers.tiny import write_rows
from PIL import Image

import ramet
from ramet.pictures import Picture, pictures_of
from ramet.tasks.prompts import build_messages
from ramet.trainer.objects import using_objects
from ramet.trainer.validate import open_data

ASKED = {"question": "How many?", "answer": 1}
FIRST, SECOND = noise(1), noise(2)


def encoded(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


@pytest.fixture
def read(tmp_path, monkeypatch):
    """Each problem's key and messages. A list of rows is given as it is, and `file=` saves it."""
    monkeypatch.chdir(tmp_path)
    Path("data/in").mkdir(parents=True)
    FIRST.save("data/in/a.png")
    SECOND.save("data/in/b.bmp")

    def run(rows, file=None, **task):
        if file and file.endswith("parquet"):
            pq.write_table(pa.Table.from_pylist(rows), file)
        elif file:
            write_rows(Path(file), rows)
        settings = {"task": {"name": "shapes", "holdout": 0, **task}}
        with (
            using_objects(settings, {"task.train": file or rows}) as config,
            open_data(config) as (kinds, data),
        ):
            return [(p.key, build_messages(kinds[""][p.kind], p)) for p in data.train]

    return run


def user(*parts):
    return [{"role": "user", "content": [*parts]}]


TEXT, PLACE = {"type": "text", "text": "How many?"}, {"type": "image"}
URL = f"data:image/png;base64,{base64.b64encode(encoded(FIRST)).decode()}"
IN_FILES = [
    {"image": "in/a.png"},
    {"Image ": "in\\a.png"},
    {"images": ["in/a.png"]},
    {"images": "['in/a.png']"},
    {"image": URL},
    {"image": URL.partition(",")[2]},
    {"question": "<image>How many?", "images": [{"image": "in/a.png"}]},
    {"question": user(PLACE, TEXT), "image": "in/a.png"},
    {"question": [{"role": "user", "content": "How many?"}], "image": "in/a.png"},
    {"question": [{"role": "user", "content": "How many?", "images": ["in/a.png"]}]},
    {"question": [{"from": "human", "value": "<image>How many?"}], "image": "in/a.png"},
    {"question": [{"from": "human", "value": [PLACE | {"path": "in/a.png"}, TEXT]}]},
    {"question": user(PLACE | {"path": "in/a.png"}, TEXT)},
    {"question": json.dumps(user(PLACE | {"image": "in/a.png"}, TEXT))},
    {"question": user({"type": "image_url", "image_url": {"url": URL}}, TEXT)},
]


def test_every_form_gives_the_same_problem(read):
    wanted = read([ASKED | {"image": FIRST}])
    [(_, [message])] = wanted
    assert message["content"] == "<image>How many? Answer with a number."
    assert message["images"][0].open().tobytes() == FIRST.tobytes()
    for row in IN_FILES:
        assert read([ASKED | row], "data/rows.jsonl") == wanted, row
    for cell in (encoded(FIRST), {"bytes": encoded(FIRST, "TIFF"), "path": "gone.tif"}):
        assert read([ASKED | {"image": cell}], "data/rows.parquet") == wanted
    for row in ({"image": FIRST}, {"images": [FIRST]}):
        assert read(datasets.Dataset.from_list([ASKED | row])) == wanted
    assert read([ASKED | {"image": Image.open("data/in/a.png")}]) == wanted
    assert read([ASKED | {"question": user(PLACE | {"image": FIRST}, TEXT)}]) == wanted
    assert read([ASKED | {"photo": FIRST}], columns={"image": "photo"}) == wanted


def test_the_layouts_of_datasets_give_that_problem_too(read):
    wanted = read([ASKED | {"image": FIRST}])
    assert read([ASKED | {"file_name": "in/a.png"}], "data/metadata.jsonl") == wanted
    datasets.Dataset.from_list([ASKED | {"image": "../data/in/a.png"}]).save_to_disk("saved")
    assert read("saved") == wanted
    row = ASKED | {
        "question": [{"role": "system", "content": "S"}, *user(PLACE, TEXT)],
        "image": FIRST,
    }
    features = {
        "question": datasets.List({"role": datasets.Value("string"), "content": datasets.Json()})
    }
    features |= {"answer": datasets.Value("int64"), "image": datasets.Image()}
    mixed = datasets.Dataset.from_list([row], datasets.Features(features))
    mixed.to_parquet("mixed.parquet")
    assert read(mixed) == read("mixed.parquet") == read([row])
    assert isinstance(mixed[0]["image"], Image.Image)
    for rows in (
        [ASKED | {"chart": FIRST}],
        datasets.Dataset.from_list([ASKED | {"chart": FIRST}]),
    ):
        with pytest.raises(ramet.UsageError, match="picture in `chart`"):
            read(rows)


def test_rows_may_share_an_image_that_pillow_has_not_yet_read(read):
    image = Image.open(io.BytesIO(encoded(noise(1, (900, 900)))))
    problems = read([ASKED | {"question": f"{i}?", "image": image} for i in range(8)])
    assert {p for _, messages in problems for p in pictures_of(messages)} == {
        Picture.of(noise(1, (900, 900)))
    }


def test_pictures_keep_their_places_and_are_a_part_of_the_key(read):
    chat = [
        *user(TEXT, PLACE),
        {"role": "assistant", "content": "One."},
        *user({"type": "text", "text": "And "}, PLACE, TEXT),
    ]
    rows = [
        ASKED | {"question": chat, "images": pair} for pair in ([FIRST, SECOND], [SECOND, FIRST])
    ]
    (key, messages), (other_key, _), (text_key, _) = read([*rows, ASKED | {"images": []}])
    assert [m["content"][:16] for m in messages] == ["How many?<image>", "One.", "And <image>How m"]
    assert pictures_of(messages) == [Picture.of(FIRST), Picture.of(SECOND)]
    assert len({key, other_key, text_key}) == 3


@pytest.mark.parametrize(
    ("row", "said"),
    [
        ({"image": "in/gone.png"}, "no file .*gone.png"),
        ({"image": "in"}, "no file"),
        ({"image": "cut.png"}, "cut.png cannot be read"),
        ({"image": "rows.jsonl"}, "damaged, or none of PNG"),
        ({"image": "huge.png"}, "past the limit of 50,000,000 pixels"),
        ({"image": 7}, "7 is no picture"),
        ({"image": "http://127.0.0.1:9/a.png?key=secret"}, r"a\.png is a URL.*task.fetch_urls"),
        ({"question": "<image><image>So?", "image": "in/a.png"}, "2 times, for 1 pictures"),
        ({"question": user(PLACE, TEXT)}, "places for 1 pictures, and the row gives 0"),
        ({"image": "in/a.png", "images": ["in/b.bmp"]}, "differ"),
        ({"photo": "in/a.png"}, "task.columns.image"),
        ({"chart": "in/a.png"}, "task.columns.image chart"),
        ({"image": {"src": "in/a.png"}}, "has no `path`"),
        ({"question": "A is <image>.", "images": ["in/a.png", "in/b.bmp"]}, "1 times, for 2"),
        ({"question": "Is <image 2> larger?", "image": "in/a.png"}, "marks for more pictures"),
    ],
)
def test_a_bad_picture_is_refused_by_its_row(read, row, said):
    Path("data/cut.png").write_bytes(encoded(FIRST)[:-200])
    Image.new("1", (8000, 7000)).save("data/huge.png") if "limit" in said else None
    rows = [ASKED | {"image": "in/b.bmp"}, ASKED | row]
    with pytest.raises(ramet.UsageError, match=f"line 2: .*{said}"):
        read(rows, "data/rows.jsonl")
    assert len(read(rows, "data/rows.jsonl", skip_bad_rows=True)) == 1


def test_a_url_is_fetched_only_when_that_is_asked_for(read):
    asked = []

    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            asked.append(self.path)

    with HTTPServer(("127.0.0.1", 0), partial(Handler, directory="data")) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        rows = [ASKED | {"image": f"http://127.0.0.1:{server.server_port}/in/a.png"}]
        with pytest.raises(ramet.UsageError):
            read(rows)
        assert not asked
        assert read(rows, fetch_urls=True) == read([ASKED | {"image": FIRST}])
        server.shutdown()


def test_a_picture_is_what_a_viewer_shows():
    exif = Image.Exif()
    exif[0x0112] = 6  # Turn it clockwise.
    pixels = np.asarray(FIRST)
    assert np.array_equal(Picture.of(encoded(FIRST, exif=exif)).open(), np.rot90(pixels, -1))
    palette = Image.new("P", (2, 2))
    palette.info["transparency"] = 0
    for image, colour in [
        (Image.new("RGBA", (2, 2), (0, 0, 0, 0)), (255, 255, 255)),
        (Image.new("LA", (2, 2), (0, 51)), (204, 204, 204)),
        (palette, (255, 255, 255)),
        (Image.new("L", (2, 2), 90), (90, 90, 90)),
        (Image.fromarray(np.full((2, 2), 90 * 257, np.uint16)), (90, 90, 90)),
    ]:
        for source in (image, encoded(image)):
            assert Picture.of(source).open().getpixel((0, 0)) == colour, image.mode


def test_a_large_set_is_not_held_in_memory(read):
    rows = [ASKED | {"image": {"bytes": encoded(noise(i, (256, 256)), "BMP")}} for i in range(300)]
    pq.write_table(pa.Table.from_pylist(rows), "large.parquet")
    read([ASKED | {"image": FIRST}])
    tracemalloc.start()
    problems = read("large.parquet")
    held, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    size = os.path.getsize("large.parquet")
    assert (held < size / 20, peak < size / 2) == (True, True)
    assert problems[7][1][0]["images"][0].open().tobytes() == noise(7, (256, 256)).tobytes()


def test_a_picture_goes_whole_to_another_process_and_a_changed_file_is_noticed(read):
    [(_, [message])] = read([ASKED | {"image": "in/a.png"}], "data/rows.jsonl")
    sent = pickle.dumps(message["images"][0])
    SECOND.save("data/in/a.png")
    assert pickle.loads(sent).open().tobytes() == FIRST.tobytes()
    with pytest.raises(ramet.UsageError, match="has changed or gone"):
        message["images"][0].open()
