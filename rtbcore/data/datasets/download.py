"""HTTP download of one file, with urllib3's retries and the system's certificates."""

from __future__ import annotations

import ssl
from collections.abc import Callable
from http import HTTPStatus
from urllib.parse import unquote
from urllib.request import getproxies, proxy_bypass

import truststore
import urllib3
from urllib3.exceptions import HTTPError, MaxRetryError, ProtocolError, ReadTimeoutError

TIMEOUT_SECONDS = 30  # for connecting, and for each read
CHUNK_BYTES = 2**18  # small enough for the progress bar to advance on a slow connection
# Backoff of 0, 1, 2 and 4 seconds, or the server's Retry-After. The listed statuses are transient.
RETRIES = urllib3.Retry(total=4, backoff_factor=0.5, status_forcelist=(408, 429, 500, 502, 503, 504))

ByteProgress = Callable[[int, int], None]  # (bytes received, Content-Length or 0 if there is none)


def download(url: str, max_bytes: int, on_progress: ByteProgress) -> bytes:
    """Return the response body of `url`, calling `on_progress` after each chunk.

    Raises:
        FileNotFoundError: For HTTP status 404.
        OSError: For any other failure that persists after the retries, and for a body of more than `max_bytes`.
    """
    try:
        with _create_pool(url) as pool:
            retries = RETRIES
            while True:
                response = pool.request("GET", url, retries=retries, timeout=TIMEOUT_SECONDS, preload_content=False)
                try:
                    return _read_body(response, max_bytes, on_progress)
                except (ProtocolError, ReadTimeoutError) as error:  # urllib3 leaves a streamed body to its caller
                    retries = retries.increment("GET", url, error=error)
                finally:
                    response.close()
                retries.sleep()
    except MaxRetryError as error:
        was_interrupted = isinstance(error.reason, ProtocolError)
        raise OSError(
            "the connection was interrupted on every attempt" if was_interrupted else str(error.reason)
        ) from None
    except HTTPError as error:
        raise OSError(str(error)) from None


def _create_pool(url: str) -> urllib3.PoolManager:
    """Create a connection pool for `url`, through the proxy that the environment names, if any."""
    certificates = truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    parsed_url = urllib3.util.parse_url(url)
    proxy = getproxies().get(parsed_url.scheme or "")
    if not proxy or proxy_bypass(parsed_url.netloc or ""):
        return urllib3.PoolManager(ssl_context=certificates)
    if "://" not in proxy:
        proxy = f"http://{proxy}"
    credentials = urllib3.util.parse_url(proxy).auth
    headers = urllib3.make_headers(proxy_basic_auth=unquote(credentials) if credentials else None)
    return urllib3.ProxyManager(proxy, proxy_headers=headers, ssl_context=certificates)


def _read_body(response: urllib3.BaseHTTPResponse, max_bytes: int, on_progress: ByteProgress) -> bytes:
    if response.status != HTTPStatus.OK:
        error_type = FileNotFoundError if response.status == HTTPStatus.NOT_FOUND else OSError
        raise error_type(f"the server answers {response.status} {response.reason}")
    content_length = response.length_remaining or 0
    body = bytearray()
    for chunk in response.stream(CHUNK_BYTES):
        body += chunk
        if max(len(body), content_length) > max_bytes:
            raise OSError(f"the response exceeds {max_bytes:,} bytes, the size limit for the pinned file")
        on_progress(len(body), content_length)
    return bytes(body)
