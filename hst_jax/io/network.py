"""Why a download failed, whichever HTTP library raised the error."""

import http.client
import socket
import ssl
from typing import NamedTuple

import requests

_CUT = (
    BrokenPipeError,
    ConnectionAbortedError,
    ConnectionResetError,
    requests.exceptions.ChunkedEncodingError,  # any body that ends early
    ssl.SSLEOFError,
)


class Failure(NamedTuple):
    cause: str
    passing: bool = False  # whether another try may succeed


def diagnose(error: BaseException) -> Failure:
    """Libraries wrap an error in several of their own. The innermost that we know is the cause."""
    chain = [error]
    while (inner := chain[-1].__cause__ or chain[-1].__context__) and inner not in chain:
        chain.append(inner)
    for link in reversed(chain):
        if failure := _recognise(link):
            return failure
    return Failure((str(chain[-1]).strip() or type(chain[-1]).__name__).splitlines()[0])


def _recognise(error: BaseException) -> Failure | None:
    if status := getattr(getattr(error, "response", None), "status_code", None):
        answer = f"{status} {http.client.responses.get(status, '')}".strip()
        return Failure(f"the server answered {answer}", status in (408, 429) or status >= 500)
    if isinstance(error, ssl.SSLCertVerificationError):
        return Failure(f"the server's certificate is not trusted ({error.verify_message})")
    if isinstance(error, socket.gaierror):
        return Failure("DNS did not find the server; is this machine offline?")
    if isinstance(error, TimeoutError):
        return Failure("the connection timed out", passing=True)
    if isinstance(error, ConnectionRefusedError):
        return Failure("the connection was refused", passing=True)
    if isinstance(error, _CUT):
        return Failure("the connection was cut", passing=True)
    if isinstance(error, OSError) and error.strerror:  # such as a full disk
        return Failure(error.strerror + (f" ({error.filename})" if error.filename else ""))
    return None
