"""The posts that `scan`, `submit` and `demo` make of their paths."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Annotated

import typer

from memetag.models.errors import SetupError
from memetag.models.images.files import find_images, path_id
from memetag.models.post import MAX_PARTS

CaptionFlag = Annotated[
    str | None,
    typer.Option(metavar="TEXT", help="Each post's caption. With no PATH, it is the whole post."),
]
TogetherFlag = Annotated[
    bool, typer.Option("--together", help=f"Make one post of up to {MAX_PARTS} files.")
]


def posts_of(
    paths: list[Path] | None, caption: str | None, together: bool
) -> Iterator[tuple[str, list[Path]]]:
    """Each post's id and files. A folder may hold millions, so they are found as they are used."""
    if not paths:
        if not caption:
            raise SetupError("Give an image, a folder of them, or --caption.")
        yield "caption", []
        return
    files = find_images(paths)
    if not (first := list(islice(files, MAX_PARTS + 1))):
        raise SetupError("There are no images in the folders given: check the path.")
    if not together:
        yield from ((path_id(file), [file]) for some in (first, files) for file in some)
    elif len(first) > MAX_PARTS:
        raise SetupError(f"A post has up to {MAX_PARTS} images: leave out --together, or some.")
    else:
        yield path_id(paths[0]), first
