"""API keys: which there are, which of them a request has sent, and the scope that each gets."""

import hashlib
import hmac
import re
import secrets
from collections.abc import Iterable, Mapping

from starlette.exceptions import HTTPException

from outcrop.config import Serving
from outcrop.errors import OutcropError
from outcrop.text import read_text

SCOPE_LENGTH = 32  # A scope is this many hexadecimal digits.
OWNER_SCOPE = "0" * SCOPE_LENGTH


def api_keys(options: Serving) -> list[str]:
    if not options.api_key_file:
        return [*options.api_key]
    try:
        lines = [line.strip() for line in read_text(options.api_key_file).splitlines()]
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise OutcropError(f"Cannot read {options.api_key_file}: {reason}. Check --api-key-file.") from None
    keys = [line for line in lines if line and not line.startswith("#")]
    if not keys:
        raise OutcropError(f"{options.api_key_file} holds no key. Write one on each line, or drop --api-key-file.")
    return [*options.api_key, *keys]


def _digest(key: bytes) -> str:
    """Stored conversations are filed under the start of this, so it must never change."""
    return hashlib.sha256(b"outcrop scope:" + key).hexdigest()


class Keys:
    """Holds the keys' digests, never the keys. It does not change once the server runs, so any thread may call it."""

    def __init__(self, keys: Iterable[str]) -> None:
        self._digests = {_digest(key.encode(errors="surrogateescape")) for key in keys}
        self._owner_digest = ""

    def add_owner(self) -> str:
        """Returns a new key for the commands of the user who runs the server. It does not count as a further key."""
        key = secrets.token_hex(32)
        self._owner_digest = _digest(key.encode())
        return key

    def __len__(self) -> int:
        return len(self._digests)

    def scope(self, headers: Mapping[str, str]) -> str:
        """The sender's scope, or a 401. With one key or none it is the empty scope, which sees all that is stored.

        Digests are compared, all of them, so the time tells neither a key's letters nor its length.
        """
        if not self._digests:
            return ""
        bearer = re.sub("(?i)^bearer +", "", headers.get("authorization", ""))
        sent = [_digest(key.encode("latin-1")) for key in (bearer, headers.get("x-api-key", ""))]
        if hmac.compare_digest(sent[0], self._owner_digest):
            return OWNER_SCOPE if len(self._digests) > 1 else ""
        matches = [each for each in sent for known in self._digests if hmac.compare_digest(each, known)]
        if not matches:
            problem = "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY' or 'x-api-key: KEY'."
            raise HTTPException(401, problem, {"WWW-Authenticate": "Bearer"})
        return matches[0][:SCOPE_LENGTH] if len(self._digests) > 1 else ""
