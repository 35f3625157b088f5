"""A conversation's images: where its record has them, and their places in its messages.

Until a chat template writes it, an image is the character `IMAGE` in a message's content.
"""

import base64
import binascii
import io
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch_5d.train.data.sources import BadRecord

IMAGE = "\ud800"  # No Unicode text holds it.
COLUMNS = ("images", "image")
_MARKER = "<image>"  # as in LLaVA's and LLaMA-Factory's data
_PARTS = ("image", "image_url", "input_image")
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF")  # Some others start a program.
_PLACE = re.compile(r"(:|, (row|shard) )\d+(, row \d+)?\Z")


def is_image(part: Mapping[str, Any]) -> bool:
    return part.get("type") in _PARTS


def source_in(part: Mapping[str, Any]) -> Any:
    """None if the part only marks the place of one of the record's images."""
    if part.get("base64"):
        return f"data:;base64,{part['base64'].rpartition(',')[2]}"
    found = next((part[key] for key in ("image", "image_url", "url", "path") if part.get(key)), None)
    return found["url"] if isinstance(found, dict) and "url" in found else found


def placed(messages: list[dict[str, Any]], listed: list[Any]) -> list[Any]:
    """The images in the order of their places, which it marks in `messages` if no part has.

    It takes the sources of its parts out of each message. `listed` are those beside the conversation.
    """
    own = [source for message in messages for source in message.pop(IMAGE, ())]
    if listed and not own:
        asking = [message for message in messages if message["role"] != "assistant"]
        for message in asking:
            message["content"] = message["content"].replace(_MARKER, IMAGE)
        own = [None] * sum(message["content"].count(IMAGE) for message in asking)
        if not own and (first := next((x for x in asking if x["role"] == "user"), None)):
            first["content"], own = IMAGE * len(listed) + first["content"], [None] * len(listed)
    if any(IMAGE in message["content"] for message in messages if message["role"] == "assistant"):
        raise BadRecord("an answer has an image, and the model can only learn to write text.")
    open_places = sum(source is None for source in own)
    if open_places != len(listed) and (open_places or len(listed) != len(own)):
        raise BadRecord(
            f"the messages have {open_places} places for images, and the record lists {len(listed)}. Give "
            f'each a part {{"type": "image"}}, or a {_MARKER} in the text.'
        )
    left = iter(listed)
    return [next(left) if source is None else source for source in own]


def in_parts(content: str) -> list[dict[str, str]]:
    """As chat templates take it."""
    pieces = filter(None, re.split(f"({IMAGE})", content))
    return [{"type": "image"} if x == IMAGE else {"type": "text", "text": x} for x in pieces]


def folders_for(where: str, folder: str) -> list[Path]:
    """Where a record's relative paths start: the recipe's `folder`, or else its file's and then ours."""
    if folder:
        return [Path(folder).expanduser()]
    path = Path(_PLACE.sub("", where))
    return [path if path.is_dir() else path.parent, Path()]


def load(source: Any, folders: list[Path]) -> Any:
    """Upright and in RGB, as transformers loads it."""
    from PIL import Image, ImageOps

    if isinstance(source, Mapping):  # as `datasets` stores one
        source = source.get("bytes") or source.get("path")
    name = repr(source[:200]) if isinstance(source, str) and not source.startswith("data:") else "an image"
    try:
        if isinstance(source, Image.Image):
            return ImageOps.exif_transpose(source).convert("RGB")
        Image.init()
        with Image.open(_file(source, folders), formats=[x for x in _FORMATS if x in Image.OPEN]) as image:
            return ImageOps.exif_transpose(image).convert("RGB")
    except Image.UnidentifiedImageError:
        raise BadRecord(f"{name} is in none of the formats {', '.join(_FORMATS)}.") from None
    except BadRecord:
        raise
    except (OSError, ValueError, SyntaxError, binascii.Error, Image.DecompressionBombError) as error:
        raise BadRecord(f"{name} cannot be read: {str(error).rstrip('.')}.") from None


def _file(source: Any, folders: list[Path]) -> Path | io.BytesIO:
    if isinstance(source, bytes):
        return io.BytesIO(source)
    if not isinstance(source, str):
        raise BadRecord(f"an image must be a path, a data: URL or bytes, not a {type(source).__name__}.")
    if source.startswith("data:"):
        return io.BytesIO(base64.b64decode(source.partition(",")[2]))
    if re.match(r"(?!file:)\w+://", source):
        raise BadRecord(
            f"the image {source[:200]!r} is a URL, which is not fetched. Download it, and give its path."
        )
    name = Path(source.removeprefix("file://")).expanduser()
    if path := next((folder / name for folder in folders if (folder / name).is_file()), None):
        return path
    raise BadRecord(
        f"there is no image {str(folders[0] / name)[:300]!r}. Name the folder that the paths start from in "
        "torch_5d.image_folder."
    )
