"""What to do when a request to the hub fails: wait and try again, or say what is wrong."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime
from http import HTTPStatus
from typing import Any, TypeVar

from huggingface_hub import constants, errors, get_token
from huggingface_hub.utils import httpx, parse_ratelimit_headers  # type: ignore[attr-defined]

from outcrop.errors import ModelError

log = logging.getLogger("outcrop")

T = TypeVar("T")

RETRY_SECONDS: tuple[int, ...] = (0, 1, 2, 4, 8, 15, *[30] * 30)  # The pauses outlast a quarter of an hour.
FIRST_CONTACT_RETRIES = 2  # A machine that is offline should be told so at once.
MAX_ASKED_SECONDS = 3600  # If the hub asks for a longer wait, the user is told instead.


def patiently(request: Callable[[], T], progress: Callable[[], int] = lambda: 0, first_contact: bool = False) -> T:
    """Repeats a request while its failure may pass. The pauses start again whenever `progress` has a new high."""
    furthest = progress()
    failures = 0
    while True:
        try:
            return request()
        except (httpx.TransportError, errors.HfHubHTTPError) as error:
            if progress() > furthest:
                furthest = progress()
                failures = 0
            response = getattr(error, "response", None)
            is_unreachable = first_contact and response is None and failures >= FIRST_CONTACT_RETRIES
            if is_unreachable or failures >= len(RETRY_SECONDS) or not _may_pass(response):
                raise
            asked = _asked_seconds(response)
            if asked > MAX_ASKED_SECONDS:
                raise ModelError(
                    f"{constants.ENDPOINT} asks for a wait of {asked / 60:,.0f} minutes. Run again then: what has "
                    "arrived is kept. Its limits are higher after `hf auth login`."
                ) from error
            pause = max(RETRY_SECONDS[failures], asked)
            if pause and (response is not None or not first_contact):
                log.warning("A request to the hub failed (%s). Trying again in %.0f s.", _cause(error), pause)
            time.sleep(pause)
            failures += 1


def _may_pass(response: Any) -> bool:
    if response is None:  # The connection failed.
        return True
    passing = HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS
    return bool(response.is_server_error or response.status_code in passing)


def _asked_seconds(response: Any) -> float:
    """The wait that `Retry-After` or `RateLimit` asks for, whichever is longer."""
    if response is None:
        return 0
    waits = [0.0]
    limit = parse_ratelimit_headers(response.headers)
    if limit and limit.remaining == 0:
        waits.append(limit.reset_in_seconds + 1)  # Its seconds are rounded down.
    after = response.headers.get("Retry-After", "").strip()
    with suppress(ValueError, OverflowError):
        waits.append(float(after) if after.isdigit() else parsedate_to_datetime(after).timestamp() - time.time())
    return max(waits)


def _cause(error: Exception) -> str:
    status = getattr(getattr(error, "response", None), "status_code", None)
    if status == HTTPStatus.TOO_MANY_REQUESTS:
        return "HTTP 429, too many requests"
    return f"HTTP {status}" if status else str(error) or type(error).__name__


@contextmanager
def explained(repo: str) -> Iterator[None]:
    try:
        yield
    except errors.GatedRepoError as error:
        raise _gated(repo) from error
    except errors.RepositoryNotFoundError as error:
        raise ModelError(
            f"{repo} is neither a path on this machine nor a model on {constants.ENDPOINT}. "
            "Check the spelling; if the model is private, run `hf auth login`."
        ) from error
    except errors.OfflineModeIsEnabled as error:
        raise ModelError(f"{repo} is not in the cache. Unset HF_HUB_OFFLINE to download it.") from error
    except (httpx.HTTPError, OSError, ValueError) as error:
        if getattr(getattr(error, "response", None), "status_code", None) == HTTPStatus.UNAUTHORIZED:
            raise ModelError(
                f"{constants.ENDPOINT} wants a valid token for {repo} (HTTP 401). Run `hf auth login`, or set HF_TOKEN."
            ) from error
        raise ModelError(
            f"Cannot download {repo} from {constants.ENDPOINT}: {_cause(error)}. "
            "Check the name, the connection and the disk, and run again: what has arrived is kept."
        ) from error


def _gated(repo: str) -> ModelError:
    page = f"{constants.ENDPOINT}/{repo}"
    if get_token():
        remedy = (
            f"Your token has no access yet. Accept its terms at {page}, and wait if its owner must approve. "
            "A fine-grained token also needs the permission to read gated repositories; `hf auth login` changes it."
        )
    else:
        remedy = f"Sign in and accept its terms at {page}. Then run `hf auth login`, or set HF_TOKEN."
    return ModelError(f"{repo} is gated: its owner decides who may download it. {remedy}")
