"""The pictures that a report shows, as `data:` URLs, so that the page is one file."""

import base64
from collections.abc import Iterable, Sequence

from ramet.runs.folder import RunFolder

MOST_BYTES = 8_000_000


def embed_pictures(names: Iterable[str], folders: Sequence[RunFolder]) -> dict[str, str]:
    """The first ones, for as long as there is room. The page says where it has left one out."""
    urls, room = {}, MOST_BYTES
    for name in dict.fromkeys(names):
        data = next(filter(None, (folder.read_picture(name) for folder in folders)), b"")
        if (room := room - len(data)) < 0:
            break
        if data:
            urls[name] = f"data:image/webp;base64,{base64.b64encode(data).decode()}"
    return urls
