"""JSON replies."""

import io
import json
from typing import Any

from fastapi import Response

Json = dict[str, Any]

# The output is ASCII, because a request can hold lone surrogates, and some of it is sent back.
_ENCODER = json.JSONEncoder(separators=(",", ":"))
dump = _ENCODER.encode


def reply(body: object, status: int = 200) -> Response:
    return Response(dump(body), status, media_type="application/json")


def long_reply(body: object) -> Response:
    """For a worker thread. It is slower than `reply`, but does not hold the GIL from start to end."""
    text = io.StringIO()
    text.writelines(_ENCODER.iterencode(body))
    return Response(text.getvalue(), media_type="application/json")
