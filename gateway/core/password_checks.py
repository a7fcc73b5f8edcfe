"""Password checks: quick ones at once, and slow ones off the event loop, fairly."""

import asyncio
import hmac
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from keepwhile.actors.model import passwords
from keepwhile.actors.model.cache import BoundedCache
from keepwhile.actors.model.records import User

_REMEMBERED_MAX = 100_000
# One core is left to the event loop. Each scrypt hash takes 16 MiB while it runs.
_THREADS = max(1, min((os.cpu_count() or 1) - 1, 4))
# A client may send its login and its messages and hang up. After this it has more likely given up.
_HASTE_SECONDS = 2.0
_REFUSAL_SECONDS_MAX = 1.0


@dataclass(slots=True)
class _Check:
    user: User
    password: bytes
    asked_at: float
    result: "asyncio.Future[bool]"
    # Each of those who wait for it can be asked whether its client has left.
    waiters: list[Callable[[], bool]] = field(default_factory=list)


class PasswordChecks:
    """Equal attempts share one check, and a right one is remembered: a reconnect storm costs one
    hash per user. Each host and user takes turns, so wrong passwords delay only their own sender.
    """

    def __init__(self, clock: Callable[[], float], threads: int = _THREADS) -> None:
        self._clock = clock
        self._hasher = ThreadPoolExecutor(threads, "passwords")
        self._idle_threads = threads
        self._secret = os.urandom(32)  # Attempts are known by HMAC, so no password is kept.
        self._right: BoundedCache[bytes, bool] = BoundedCache(_REMEMBERED_MAX)
        self._open: dict[bytes, _Check] = {}
        self._turns: dict[tuple[str, str], dict[bytes, _Check]] = {}
        self._latest_seconds = 0.05  # How long the latest slow check took.

    async def verify(
        self, user: User | None, password: bytes, host: str, has_left: Callable[[], bool]
    ) -> bool:
        if user is not None:
            if passwords.is_slow(user.password_hash, user.algorithm):
                return await self._verify_slowly(user, password, host, has_left)
            if passwords.verify_password(password, user.password_hash, user.algorithm):
                return True
        # A refusal that came sooner would tell which users exist.
        await asyncio.sleep(min(self._latest_seconds, _REFUSAL_SECONDS_MAX))
        return False

    async def _verify_slowly(
        self, user: User, password: bytes, host: str, has_left: Callable[[], bool]
    ) -> bool:
        attempt = b"\0".join((user.algorithm.encode(), user.password_hash.encode(), password))
        key = hmac.digest(self._secret, attempt, "sha256")
        if self._right.get(key):
            return True
        check = self._open.get(key)
        if check is None:
            result = asyncio.get_running_loop().create_future()
            check = _Check(user, password, self._clock(), result)
            self._open[key] = self._turns.setdefault((host, user.name), {})[key] = check
        check.waiters.append(has_left)
        try:
            self._start_next()
            return await asyncio.shield(check.result)
        finally:
            check.waiters.remove(has_left)

    def _start_next(self) -> None:
        while self._turns and self._idle_threads:
            sender = next(iter(self._turns))
            checks = self._turns.pop(sender)
            key = next(iter(checks))
            check = checks.pop(key)
            if checks:
                self._turns[sender] = checks
            if self._is_wanted(check):
                self._hash(key, check)
            else:
                self._open.pop(key).result.set_result(False)

    def _is_wanted(self, check: _Check) -> bool:
        is_fresh = self._clock() - check.asked_at < _HASTE_SECONDS
        return any(is_fresh or not has_left() for has_left in check.waiters)

    def _hash(self, key: bytes, check: _Check) -> None:
        def finished(hashed: "asyncio.Future[bool]") -> None:
            right = not hashed.cancelled() and hashed.exception() is None and hashed.result()
            if right:
                self._right.put(key, True)
            self._open.pop(key).result.set_result(right)
            self._latest_seconds = self._clock() - check.asked_at
            self._idle_threads += 1
            self._start_next()

        self._idle_threads -= 1
        arguments = (check.password, check.user.password_hash, check.user.algorithm)
        loop = asyncio.get_running_loop()
        hashing = loop.run_in_executor(self._hasher, passwords.verify_password, *arguments)
        hashing.add_done_callback(finished)
