"""Reading and writing STOMP frames.

    SEND LF                   The command. Any line may end in CR LF instead.
    destination:/queue/a LF   The headers. Of a repeated name, the first counts.
    content-length:5 LF       Without this one, the body ends at the first NUL.
    LF
    hello NUL                 The body. Line ends and stray NULs may follow it.

From version 1.1 on, a header escapes a backslash, a colon, LF and CR. Inside the broker, names and
values are UTF-8 bytes that are escaped as in 1.2, whichever version brought them. Most are then
stored and passed on as they came.
"""

# Compiled by mypyc.

import re
from collections.abc import Iterator
from typing import Final

from librt.strings import BytesWriter
from mypy_extensions import i64, u8

from keepwhile.actors.model.vocabulary import Code, Refused
from keepwhile.gateway.stomp.errors import StompError

Headers = dict[bytes, bytes]

VERSIONS: Final = ("1.0", "1.1", "1.2")
HEAD_BYTES_MAX: Final = 128 * 1024
_HEADERS_MAX: Final = 1000
_ID_BYTES_MAX: Final = 1024

_NUL: Final = 0
_LF: Final = 10
_CR: Final = 13
_COLON: Final = 58
_BACKSLASH: Final = 92
# This has a 1 for each byte that needs neither an escape nor a check, in any version.
_ORDINARY: Final = bytes([byte < 128 and byte not in b"\0\n\r:\\" for byte in range(256)])
_CONTENT_LENGTH: Final = re.compile(rb"\ncontent-length:([0-9]+)")


class Frame:
    def __init__(self, command: str) -> None:
        self.command = command
        self.headers: Headers = {}
        self.body = b""

    def required(self, name: bytes, phrase: str = "Missing header") -> bytes:
        value = self.headers.get(name)
        if value is None:
            text = f"{self.command} must have a '{name.decode()}' header"
            raise StompError(Code.MALFORMED, text, phrase)
        return value

    def text(self, name: bytes, default: str = "") -> str:
        value = self.headers.get(name)
        return default if value is None else text_of(value)

    def flag(self, name: bytes, default: bool = False) -> bool:
        value = self.headers.get(name)
        if value is None:
            return default
        value = value.lower()
        if value not in (b"true", b"false"):
            raise Refused(Code.INVALID, f"header '{name.decode()}' must be true or false")
        return value == b"true"

    def number(self, name: bytes) -> int | None:
        value = self.headers.get(name)
        if value is None:
            return None
        number = whole_number(value)
        if number is None:
            text = f"header '{name.decode()}' must be a whole number, 0 or more"
            raise Refused(Code.INVALID, text)
        return number

    def content_length(self) -> int | None:
        """Other frames have no body, but some clients copy a MESSAGE's headers into them."""
        counts = self.command in ("SEND", "CONNECT", "STOMP")
        return self.number(b"content-length") if counts else None


_NO_FRAME: Final = Frame("")


class Parser:
    """Reads one connection's frames, each in two steps: its head, and then its body.

    A step returns how far it got. If it could not finish, it sets `wanted`, and must be called
    again with at least that many bytes from there on. No byte of a head is walked twice. Errors
    quote no header, since one may be a password.
    """

    def __init__(self) -> None:
        self.version = ""  # It is empty until the login has chosen one.
        self.frame = _NO_FRAME  # The caller takes it between the steps, and the second fills it.
        self.in_body = False
        self.wanted: i64 = 0
        self.body_bytes: i64 = 0  # This many have come of a body without content-length.
        self._body = bytearray()
        self._head_bytes: i64 = 0
        self._header_count: i64 = 0
        # These are offsets in the line that has not ended yet, or -1.
        self._walked: i64 = 0
        self._colon: i64 = -1
        self._unusual: i64 = -1

    def read_head(self, data: bytes, start: i64) -> i64:
        size: i64 = len(data)
        if self._head_bytes == 0 and self._walked == 0:
            while start < size and data[start] in (_LF, _CR, _NUL):
                start += 1
        limit = start + HEAD_BYTES_MAX - self._head_bytes
        end = min(size, limit)
        at = start + self._walked
        while at < end:
            byte: i64 = data[at]
            if _ORDINARY[byte]:
                pass
            elif byte == _LF:
                self._take_line(data, start, at - 1 if at > start and data[at - 1] == _CR else at)
                self._colon = self._unusual = -1
                if self.in_body:
                    self._head_bytes = self._header_count = self._walked = 0
                    self.wanted = self.body_bytes = 0
                    return at + 1
                self._head_bytes += at + 1 - start
                start = at + 1
            elif byte == _NUL:
                text = "a frame ended before the blank line after its headers"
                raise Refused(Code.MALFORMED, text)
            elif byte == _COLON and self._colon < 0:
                self._colon = at - start
            elif self._unusual < 0:
                self._unusual = at - start
            at += 1
        if at >= limit:
            raise Refused(Code.TOO_LARGE, f"a frame's headers exceed {HEAD_BYTES_MAX} bytes")
        self._walked = at - start
        self.wanted = self._walked + 1
        return start

    def _take_line(self, data: bytes, start: i64, end: i64) -> None:
        if self._head_bytes == 0:
            self.frame = Frame(_decoded(data[start:end]))
            return
        if start == end:
            self.in_body = True
            return
        self._header_count += 1
        if self._header_count > _HEADERS_MAX:
            raise Refused(Code.TOO_LARGE, f"a frame has more than {_HEADERS_MAX} headers")
        if self._colon <= 0:
            raise Refused(Code.MALFORMED, "a header is not of the form name:value")
        name, value = data[start : start + self._colon], data[start + self._colon + 1 : end]
        if 0 <= self._unusual < end - start:
            value = self._normalised(value)
            name = self._normalised(name) if self._unusual < self._colon else name
        self.frame.headers.setdefault(name, value)

    def _normalised(self, written: bytes) -> bytes:
        # Of the two ways to log in, only CONNECT is exempt from escaping.
        escaped = self.version != "1.0" if self.version else self.frame.command == "STOMP"
        return escape(unescape(_decoded(written)) if escaped else _decoded(written))

    def read_body(self, data: bytes, start: i64) -> i64:
        size: i64 = len(data)
        length = self.frame.content_length()
        if length is not None:
            end: i64 = start + length
            if end >= size:
                self.wanted = end + 1 - start
                return start
            if data[end] != _NUL:
                text = f"no NUL follows the {length} bytes of content-length"
                raise Refused(Code.MALFORMED, text)
            self.frame.body = data[start:end]
        else:
            end = data.find(_NUL, start)
            if end < 0:
                # What has come is kept here, so that a long body is not searched again.
                self._body += data[start:]
                self.body_bytes, self.wanted = len(self._body), 1
                return size
            self.frame.body = data[start:end]
            if self.body_bytes:
                self.frame.body = b"".join((self._body, self.frame.body))
                self._body = bytearray()
            self.body_bytes = len(self.frame.body)
        self.frame, self.in_body, self.wanted = _NO_FRAME, False, 0
        return end + 1


def _decoded(written: bytes) -> str:
    try:
        return written.decode()
    except UnicodeDecodeError:
        raise Refused(Code.MALFORMED, "a frame's headers are not valid UTF-8") from None


def whole_number(digits: bytes) -> int | None:
    if digits.startswith(b" ") or digits.endswith(b" "):
        digits = digits.strip(b" ")
    number: i64 = 0
    for index in range(len(digits)):
        digit: i64 = digits[index] - 48
        if not 0 <= digit <= 9 or index >= 18:
            return None
        number = 10 * number + digit
    return number if digits else None


def checked_id(value: bytes) -> str:
    """Returns a name that a client chooses and the connection keeps."""
    text = text_of(value)
    if len(text.encode()) > _ID_BYTES_MAX:
        raise Refused(Code.TOO_LARGE, f"an id exceeds {_ID_BYTES_MAX} bytes")
    return text


def text_of(value: bytes) -> str:
    return unescape(value.decode())


def unescape(text: str) -> str:
    if "\\" not in text:
        return text
    parts = []
    for written in text.split("\\\\"):
        part = written.replace("\\c", ":").replace("\\n", "\n").replace("\\r", "\r")
        if "\\" in part:
            problem = "a header has an undefined escape; write a backslash twice"
            raise Refused(Code.MALFORMED, problem)
        parts.append(part)
    return "\\".join(parts)


def escape(text: str) -> bytes:
    """No version can escape NUL, so a replacement character keeps it from ending the frame."""
    for index in range(len(text)):
        code: i64 = ord(text[index])
        if code > 127 or not _ORDINARY[code]:
            text = text.replace("\\", "\\\\").replace(":", "\\c").replace("\0", "\ufffd")
            return text.replace("\n", "\\n").replace("\r", "\\r").encode("utf-8", "replace")
    return text.encode()


def in_version(lines: bytes, version: str) -> bytes:
    """Rewrites header lines, each behind a line feed, or one value, for a client's version.

    1.1 has no escape for CR. 1.0 has none at all, but keeps those without which a header would end
    early, and so could forge another: of a line end, and of a colon in a name.
    """
    if version == "1.2" or _BACKSLASH not in lines:
        return lines
    out = BytesWriter()
    in_name = False
    at: i64 = 0
    while at < len(lines):
        byte: i64 = lines[at]
        if byte == _BACKSLASH:
            at += 1
            byte = lines[at]
            if version == "1.1" and byte == ord("r"):
                byte = _CR
            elif version == "1.0" and byte == ord("c") and not in_name:
                byte = _COLON
            elif version == "1.1" or byte != _BACKSLASH:
                out.append(_BACKSLASH)
        elif byte in (_LF, _COLON):
            in_name = byte == _LF
        out.append(u8(byte))
        at += 1
    return out.getvalue()


def write_header(out: BytesWriter, name: bytes, value: bytes) -> None:
    out.append(_LF)
    out.write(name)
    out.append(_COLON)
    out.write(value)


def write_number(out: BytesWriter, number: i64) -> None:
    if number >= 10:
        write_number(out, number // 10)
    out.append(u8(48 + number % 10))


def build(command: bytes, headers: dict[str, str], version: str, body: bytes = b"") -> bytes:
    out = BytesWriter()
    for name, value in headers.items():
        write_header(out, escape(name), escape(value))
    if body:
        write_header(out, b"content-length", b"%d" % len(body))
    return b"".join((command, in_version(out.getvalue(), version), b"\n\n", body, b"\0"))


def split_written(data: bytes) -> Iterator[bytes]:
    """Yields the frames and heart-beats in something that we wrote."""
    at = 0
    while at < len(data):
        if data[at] == _LF:
            end = at + 1
        else:
            head_end = data.index(b"\n\n", at)
            length = _CONTENT_LENGTH.search(data, at, head_end)
            end = head_end + 3 + (int(length[1]) if length else 0)
        yield data[at:end]
        at = end
