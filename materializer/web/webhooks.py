"""Posting a consumer's pages as Standard Webhooks. It needs the `push` extra."""

import asyncio
import base64
import binascii
import re
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing, suppress
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from hashlib import blake2b

import httpx
import structlog
from standardwebhooks import Webhook
from tenacity import RetryCallState, wait_random_exponential

from materializer.clock import Clock
from materializer.errors import ConfigError, MaterializerError
from materializer.web.responses import as_json, page_body
from storage import Page
from storage.consuming.deliveries import Delivery
from storage.consuming.hold import Hold
from storage.server.retries import error_of, retried

log = structlog.get_logger()

MAX_BODY = 500_000
_BACKOFF = wait_random_exponential(multiplier=0.25, min=0.1, max=60)
_LONGEST_RETRY_AFTER = 3600
_SHORTEST_SECRET = 24
_LONGEST_ANSWER = 65_536
_ADVICE = {
    **dict.fromkeys((301, 302, 303, 307, 308), "Redirects are not followed, so give the final URL."),
    **dict.fromkeys((401, 403), "Check that it has the same secret."),
    413: "The page has only one row, so raise the receiver's limit or make that row smaller.",
}
_HEADER = re.compile(r"([\w!#$%&'*+.^`|~-]+):[ \t]*([\t -~]*)", re.ASCII)
_OWN_HEADERS = re.compile(
    r"webhook-(id|timestamp|signature)|content-(type|length|encoding)|(accept|transfer)-encoding",
    re.IGNORECASE,
)


class _TooLarge(Exception):
    """The receiver wants a smaller body."""


class _NotTaken(Exception):
    def __init__(self, cause: str, retry_after: float = 0) -> None:
        super().__init__(cause)
        self.retry_after = retry_after


class Endpoint:
    """The URL and the headers can hold a token, so only the host is ever shown."""

    def __init__(
        self,
        url: str,
        secret: str | None,
        timeout: float,
        clock: Clock,
        *,
        max_bytes: int = MAX_BODY,
        headers: Sequence[str] = (),
    ) -> None:
        self._url = _checked_url(url)
        self._signer = Webhook(_key_of(secret))
        self._timeout = timeout
        self._clock = clock
        self._max_bytes = max_bytes
        self._headers = _checked_headers(headers)

    @property
    def consumer(self) -> str:
        """A name of its own for each URL, since two pushes under one name would share the pages out."""
        digest = blake2b(str(self._url.copy_with(userinfo=b"")).encode(), digest_size=4).hexdigest()
        return f"push-{self._url.host[:100]}-{digest}"

    async def serve(self, view: str, hold: Hold, deliveries: AsyncGenerator[Delivery, None]) -> None:
        """Post pages until cancelled, or until the endpoint says that it is gone."""
        told = None
        async with httpx.AsyncClient(timeout=None, follow_redirects=False) as http, aclosing(deliveries):
            async for delivery in deliveries:
                # Writes that change no row can still move `as_of`, which alone is not worth a request.
                page = delivery.page
                if page.changed or page.deleted or page.reset or _standing(hold, page) != told:
                    await self._post_what_fits(http, view, hold, delivery)
                told = _standing(hold, delivery.page)

    async def _post_what_fits(
        self, http: httpx.AsyncClient, view: str, hold: Hold, delivery: Delivery
    ) -> None:
        """Shorten the page until its body is within the limit and the receiver takes it."""
        while True:
            message_id, body = await asyncio.to_thread(_message, view, hold, delivery)
            can_shrink = delivery.count > 1
            if can_shrink and len(body) > self._max_bytes:
                delivery.shorten(max(1, delivery.count * self._max_bytes // len(body)))
                continue
            try:
                return await self._post_until_taken(http, hold, message_id, body, can_shrink=can_shrink)
            except _TooLarge:
                self._max_bytes = len(body) // 2
                log.warning(
                    "push_too_large", host=self._url.host, refused=len(body), max_bytes=self._max_bytes
                )

    async def _post_until_taken(
        self, http: httpx.AsyncClient, hold: Hold, message_id: str, body: str, *, can_shrink: bool
    ) -> None:
        is_first = True

        async def attempt() -> None:
            nonlocal is_first
            # Once the hold is lost the position cannot move, so giving the page up skips nothing.
            if is_first or await hold.still_stands():
                is_first = False
                await self._post(http, message_id, body, can_shrink=can_shrink)

        def wait(state: RetryCallState) -> float:
            error = error_of(state)
            seconds = max(_BACKOFF(state), error.retry_after if isinstance(error, _NotTaken) else 0)
            log.warning("push_failed", host=self._url.host, error=str(error), retry_in=round(seconds, 1))
            return seconds

        await retried(attempt, lambda error: isinstance(error, _NotTaken), wait=wait, sleep=self._clock.sleep)

    async def _post(self, http: httpx.AsyncClient, message_id: str, body: str, *, can_shrink: bool) -> None:
        now = datetime.now(UTC)
        headers = {
            **self._headers,
            "Content-Type": "application/json",
            "Accept-Encoding": "identity",
            "webhook-id": message_id,
            "webhook-timestamp": str(int(now.timestamp())),
            "webhook-signature": self._signer.sign(message_id, now, body),
        }
        try:
            async with (
                asyncio.timeout(self._timeout),
                http.stream("POST", self._url, content=body, headers=headers) as answer,
            ):
                async for _ in answer.aiter_raw():  # a connection is used again only if its answer was read
                    if answer.num_bytes_downloaded > _LONGEST_ANSWER:
                        break
        except TimeoutError:
            raise _NotTaken(f"It gave no answer in {self._timeout:g} s.") from None
        except (httpx.HTTPError, httpx.InvalidURL) as error:  # the latter is for an odd `Location`
            raise _NotTaken(f"{type(error).__name__}: {error}") from None
        if answer.status_code == httpx.codes.GONE:
            cause = f"{self._url.host} answered 410 Gone, and so wants no more pages."
            raise MaterializerError(cause, "Push again to resume, or remove the consumer.")
        if answer.status_code == httpx.codes.REQUEST_ENTITY_TOO_LARGE and can_shrink:
            raise _TooLarge
        if not answer.is_success:
            cause = f"It answered {answer.status_code}. {_ADVICE.get(answer.status_code, '')}".strip()
            raise _NotTaken(cause, _seconds_in(answer.headers.get("retry-after", "")))


def _message(view: str, hold: Hold, delivery: Delivery) -> tuple[str, str]:
    """A page's id and body. The body is ASCII, so its length is its size."""
    page = delivery.page
    content = as_json(
        {"view": view, "partition": page.partition, "orphaned": page.orphaned, **page_body(page)}
    )
    # The round makes the ids new after a rewind, whose pages must not pass for duplicates.
    message_id = f"msg_{blake2b(f'{hold.round}{content}'.encode(), digest_size=16).hexdigest()}"
    stamp = delivery.time.isoformat(timespec="milliseconds").replace("+00:00", "Z")
    return message_id, f'{{"type":"view.changed","timestamp":"{stamp}","data":{content}}}'


def _standing(hold: Hold, page: Page) -> tuple[object, ...]:
    return hold.round, page.partition, page.has_more, page.as_of is None, page.orphaned


def _checked_headers(lines: Sequence[str]) -> dict[str, str]:
    headers: dict[str, str] = {}
    for number, line in enumerate(lines, 1):
        if not (match := _HEADER.fullmatch(line.strip())):
            cause = f"--header number {number} is not a name, a colon and a value in ASCII on one line."
            raise ConfigError(cause, "Write it as --header 'Authorization: Bearer TOKEN'.")
        if _OWN_HEADERS.fullmatch(name := match[1]):
            raise ConfigError(f"`push` sets the header {name} itself.", "Leave it out.")
        if name.lower() in map(str.lower, headers):
            raise ConfigError(f"The header {name} is given twice.", "Give its values once, with commas.")
        headers[name] = match[2]
    return headers


def _seconds_in(retry_after: str) -> float:
    """The header has seconds or a date. Anything else asks for no pause."""
    if retry_after.isdecimal():
        return min(float(retry_after), _LONGEST_RETRY_AFTER)
    with suppress(ValueError, OverflowError):
        moment = parsedate_to_datetime(retry_after)
        left = moment.replace(tzinfo=moment.tzinfo or UTC) - datetime.now(UTC)
        return min(left.total_seconds(), _LONGEST_RETRY_AFTER)
    return 0


def _checked_url(text: str) -> httpx.URL:
    with suppress(httpx.InvalidURL, UnicodeError):
        url = httpx.URL(text)
        if url.scheme in ("http", "https") and url.host and 0 < (url.port or 80) <= 65_535:
            return url
    raise ConfigError("The URL is not an http or https URL.", "Write it as https://search.example.com/hooks.")


def _key_of(secret: str | None) -> bytes:
    with suppress(binascii.Error, ValueError):
        text = (secret or "").strip().removeprefix("whsec_").rstrip("=")
        if len(key := base64.b64decode(text + "=" * (-len(text) % 4), validate=True)) >= _SHORTEST_SECRET:
            return key
    problem = "not set" if secret is None else f"not `whsec_` and at least {_SHORTEST_SECRET} bytes in base64"
    raise ConfigError(
        f"`push_secret`, which signs each page, is {problem}.",
        "Set MATERIALIZER_PUSH_SECRET=whsec_$(openssl rand -base64 32), and give the receiver the same.",
    )
