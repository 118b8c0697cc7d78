"""An image inside JSON, in any of the forms of base64 that producers write."""

import binascii
import re

from memetag.models.errors import BadPost
from memetag.models.post import check_size

DATA_URL = re.compile(r"\s{0,64}data:[^,]{0,256};base64,", re.IGNORECASE)
_URL_SAFE = bytes.maketrans(b"-_", b"+/")


def from_base64(text: str) -> bytes:
    if prefix := DATA_URL.match(text):
        text = text[prefix.end() :]
    digits = text.encode().translate(_URL_SAFE, b" \t\r\n").rstrip(b"=")
    check_size(len(digits) * 3 // 4)
    try:
        return binascii.a2b_base64(digits + b"=" * (-len(digits) % 4), strict_mode=True)
    except binascii.Error:
        raise BadPost("invalid_base64", "The image is not valid base64.") from None
