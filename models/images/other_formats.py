"""What to say of a file that no decoder here opens."""

import filetype

from memetag.models.errors import BadPost

UNSUPPORTED_MEDIA = "unsupported_media"
_KNOWN = "use JPEG, PNG, WebP, GIF, AVIF, HEIC, JPEG XL, BMP, TIFF, MP4, MOV or WebM"


class OtherMedia(BadPost):
    """Sound, video or a document that people can open. `pictures` names it as unexamined."""

    def __init__(self) -> None:
        super().__init__(
            UNSUPPORTED_MEDIA, "The file is not an image, nor a clip that can be read."
        )


def unidentified(data: bytes) -> BadPost:
    kind = filetype.guess_extension(data)
    if kind in {"jpg", "png", "apng", "webp", "gif", "avif", "heic", "bmp", "tif"}:
        return BadPost("corrupt_image", f"The {kind.upper()} image is damaged.")
    media = (filetype.is_audio, filetype.is_video, filetype.is_document)
    if kind == "pdf" or any(is_kind(data) for is_kind in media):
        return OtherMedia()
    what = f"{kind.upper()} is not supported" if kind else "This is not an image in a known format"
    return BadPost("unsupported_format", f"{what}: {_KNOWN}.")
