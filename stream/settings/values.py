"""The limits and the kinds of value that settings share."""

import re
from typing import Annotated

from pydantic import Field

# The largest image as base64, with line breaks and escapes, and the rest of its post.
MAX_RECORD_BYTES = 32 * 2**20
MAX_MESSAGE_BYTES = MAX_RECORD_BYTES + 2**20  # with its key and headers

_HOST = r"(\[[0-9a-f:.]+\]|[a-z0-9_][a-z0-9_.-]*)"
_PORT = r"(:(?P<port>\d{1,5}))?"

Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9._-]{1,240}$")]
# With no user name or password in it, and so safe to show.
Url = Annotated[str, Field(pattern=rf"(?i)^https?://{_HOST}(:\d{{1,5}})?(/[!-~]*)?$")]
Port = Annotated[int, Field(ge=0, le=65535)]
Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Days = Annotated[float, Field(gt=0, le=36_500)]


def in_clear(url: str | None) -> bool:
    """Whether what is sent there leaves this machine without TLS."""
    elsewhere = r"(?i)http://(?!(localhost|127\.0\.0\.1|\[::1\])([:/]|$))"
    return re.match(elsewhere, url or "") is not None


def is_address(text: str) -> bool:
    match = re.fullmatch(_HOST + _PORT, text)
    return match is not None and int(match["port"] or 0) <= 65535
