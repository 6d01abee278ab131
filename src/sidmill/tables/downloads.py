"""Reading from a server: why a read failed, trying again when that may help, and a whole body over HTTP."""

import time
from collections.abc import Callable, Iterator
from functools import cache
from http.cookiejar import DefaultCookiePolicy
from typing import Any, TypeVar
from urllib.parse import urljoin

from sidmill.addresses import expanded, redacted, redacted_text
from sidmill.errors import InputError, SidmillError

WAITS = (1, 4, 15)  # seconds before each further try, unless the server names its own
LONGEST_WAIT = 60
TIMEOUT = 30  # seconds of silence
MAX_REDIRECTS = 10

Result = TypeVar("Result")


class Missing(InputError):
    """The file is not there."""


class Outage(SidmillError):
    """The server is down or busy, which says nothing about the file."""


def with_variables(address: str) -> str:
    try:
        return expanded(address)
    except KeyError as error:
        raise InputError(
            f"{redacted(address)}: set the environment variable {error.args[0]}. For a plain $, write %24."
        ) from None


def retried(read: Callable[[], Result], name: str, address: str) -> Result:
    """Call `read` until no outage stops it, or the tries run out. Any failure becomes one line about `name`."""
    waits = iter(WAITS)
    while True:
        try:
            return read()
        except SidmillError:
            raise
        except Exception as error:  # each file system has errors of its own, for credentials, networks and packages
            failure, asked = _explained(error, name, address)
        if not isinstance(failure, Outage) or (wait := next(waits, None)) is None:
            raise failure from None
        time.sleep(min(int(asked), LONGEST_WAIT) if asked.isdecimal() else wait)


def _explained(error: BaseException, name: str, address: str) -> tuple[SidmillError, str]:
    """The failure, and the server's Retry-After. fsspec calls any failure over HTTP "not found", so see its cause."""
    causes = [error]
    while (cause := causes[-1].__cause__ or causes[-1].__context__) and cause not in causes:
        causes.append(cause)
    for cause in causes:
        response = getattr(cause, "response", cause)  # requests has the status there, and aiohttp on the error
        status = getattr(response, "status_code", None) or getattr(response, "status", None)
        if status in (401, 403):
            advice = "Check the credentials, and whether a signature has expired."
            return InputError(f"{name}: the server denies access (HTTP {status}). {advice}"), ""
        if status in (404, 410):
            return Missing(f"{name}: no such file."), ""
        if status in (408, 429, 500, 502, 503, 504):
            asked = (getattr(response, "headers", None) or {}).get("Retry-After", "")
            return Outage(f"{name}: the server is busy or down (HTTP {status}). Try again later."), asked
    shown = error.__cause__ or error if isinstance(error, FileNotFoundError) else error
    reason = redacted_text(str(shown) or repr(shown), address).splitlines()[0]
    if any(map(_is_network_failure, causes)):
        return Outage(f"{name}: the server cannot be reached, or broke off ({reason}). Try again later."), ""
    if isinstance(error, FileNotFoundError) and not isinstance(shown, ValueError):
        return Missing(f"{name}: no such file."), ""
    return InputError(f"{name}: cannot be read ({reason})."), ""


def _is_network_failure(error: BaseException) -> bool:
    """Told by name, as the libraries that raise these need not be installed."""
    names = {"ConnectionError", "TimeoutError", "Timeout", "ChunkedEncodingError"}
    names |= {"ClientConnectionError", "ClientPayloadError"}
    return any(kind.__name__ in names for kind in type(error).__mro__)


def http_blocks(address: str, check_redirect: Callable[[str], object]) -> Iterator[bytes]:
    """The whole body, in blocks. Each address that a redirect names goes to `check_redirect` before it is asked."""
    for _ in range(MAX_REDIRECTS + 1):
        with _session().get(address, stream=True, allow_redirects=False, timeout=TIMEOUT) as response:
            if not response.is_redirect:
                response.raise_for_status()
                yield from response.iter_content(2**16)
                return
            address = urljoin(address, response.headers["Location"])
        check_redirect(address)
    raise ValueError(f"more than {MAX_REDIRECTS} redirects")


@cache
def _session() -> Any:
    import requests

    class Session(requests.Session):
        def get_redirect_target(self, resp: Any) -> None:
            """None, or requests would read a redirect's body, however long."""

    session = Session()
    session.cookies.set_policy(DefaultCookiePolicy(allowed_domains=[]))  # with no cookies, threads can share it
    return session
