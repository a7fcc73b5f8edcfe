"""Slow password checks, off the event loop, and fair under a storm of logins."""

import asyncio
import hmac
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from keepwhile.actors.model import passwords
from keepwhile.actors.model.records import User

_REMEMBERED_MAX = 10_000


@dataclass(slots=True)
class _Check:
    user: User
    password: bytes
    result: "asyncio.Future[bool]"
    waiters: int = 0


class PasswordChecks:
    """Equal attempts share one check, and a right one is remembered: a reconnect storm costs one
    hash per user. Each host and user takes turns, so wrong passwords delay only their own sender.
    """

    def __init__(self) -> None:
        self._hasher = ThreadPoolExecutor(1, "passwords")
        self._secret = os.urandom(32)  # Attempts are known by HMAC, so no password is kept.
        self._right: set[bytes] = set()
        self._open: dict[bytes, _Check] = {}
        self._turns: dict[tuple[str, str], dict[bytes, _Check]] = {}
        self._hashing = False

    async def verify(self, user: User, password: bytes, host: str) -> bool:
        attempt = b"\0".join((user.algorithm.encode(), user.password_hash.encode(), password))
        key = hmac.digest(self._secret, attempt, "sha256")
        if key in self._right:
            return True
        check = self._open.get(key)
        if check is None:
            check = _Check(user, password, asyncio.get_running_loop().create_future())
            self._open[key] = self._turns.setdefault((host, user.name), {})[key] = check
        check.waiters += 1
        try:
            self._start_next()
            return await asyncio.shield(check.result)
        finally:
            check.waiters -= 1

    def _start_next(self) -> None:
        while self._turns and not self._hashing:
            sender = next(iter(self._turns))
            checks = self._turns.pop(sender)
            key = next(iter(checks))
            check = checks.pop(key)
            if checks:
                self._turns[sender] = checks
            if not check.waiters:
                del self._open[key]
                continue
            self._hashing = True
            self._hash(key, check)

    def _hash(self, key: bytes, check: _Check) -> None:
        def finished(hashed: "asyncio.Future[bool]") -> None:
            right = not hashed.cancelled() and hashed.exception() is None and hashed.result()
            if right:
                if len(self._right) >= _REMEMBERED_MAX:
                    self._right.pop()
                self._right.add(key)
            self._open.pop(key).result.set_result(right)
            self._hashing = False
            self._start_next()

        arguments = (check.password, check.user.password_hash, check.user.algorithm)
        loop = asyncio.get_running_loop()
        hashing = loop.run_in_executor(self._hasher, passwords.verify_password, *arguments)
        hashing.add_done_callback(finished)
