"""Turns obstore's exceptions into OSErrors that hold no credentials.

obstore's text repeats the request's URL and the server's reply. A reply to a bad signature has the
access key and the session token in it, and the URL that fetches a role's credentials has a token
too. So only a status, an error code and words of our own are passed on.
"""

import re
from collections.abc import Callable
from http import HTTPStatus
from typing import TypeVar

from kvcodec.errors import KVCodecError

Result = TypeVar("Result")
_STATUS = re.compile(r"status code: (\d{3})\b")
_CODE = re.compile(r"(?:<Code>|\(code: )((?:[A-Z][a-z]+){1,8})[<)]")
_FOR_CREDENTIALS = re.compile(
    r"/latest/(api/token|meta-data)|AssumeRoleWithWebIdentity|/v\d/credentials|token file"
)
_CAUSES = {  # what to look for in a failure without a status, and what it means
    "InvalidCertificate": "the server's certificate is not trusted",
    "ConnectionRefused": "the connection was refused",
    "dns error": "the host's name was not found",
    "TimedOut": "it timed out",
    "BareRedirect": "the bucket is in another region; set region= or AWS_REGION",
    "InvalidHeaderValue": "a credential has a character that HTTP forbids, such as a newline",
    "InvalidPath": "an object under the prefix has a name that cannot be listed",
}


class RequestError(OSError):
    """A request that failed, with the HTTP status and S3's error code, if there was a reply."""

    status: int | None = None
    code: str | None = None

    @property
    def means_absent(self) -> bool:
        """A reply to HEAD has no code, so it does not tell a missing bucket from a missing key."""
        return self.status == HTTPStatus.NOT_FOUND and self.code in (None, "NoSuchKey")


def redacted(request: Callable[[], Result]) -> Result:
    """Makes a call to obstore, and raises its failure as a `RequestError`."""
    try:
        return request()
    except (KeyboardInterrupt, SystemExit, MemoryError, KVCodecError):
        raise
    except BaseException as error:  # A panic in Rust is no `Exception`.
        failures = [_described(type(error).__name__, str(error))]
    # Outside the handler, the original is not its context. The list leaves no reference cycle.
    raise failures.pop()


def _described(kind: str, text: str) -> RequestError:
    status, code = (match[1] if (match := each.search(text)) else None for each in (_STATUS, _CODE))
    if status or code:
        cause = "the server answered " + " ".join(filter(None, (status, code)))
    else:
        known = (meaning for sign, meaning in _CAUSES.items() if sign in text)
        cause = next(known, f"the request failed with {kind}")
    if kind == "GenericError" and _FOR_CREDENTIALS.search(text):
        return RequestError(f"no credentials could be fetched: {cause}")
    error = RequestError(cause)
    error.status, error.code = int(status) if status else None, code
    return error
