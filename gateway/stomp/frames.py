"""Reading and writing any STOMP frame. `runs` has the fast paths for the common ones."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

from keepwhile.actors.model.vocabulary import Code, Refused

Version = Literal["1.0", "1.1", "1.2"]
VERSIONS: tuple[Version, ...] = ("1.0", "1.1", "1.2")

HEAD_BYTES_MAX = 128 * 1024
HEADERS_MAX = 1000
ID_BYTES_MAX = 1024

_LINE_ENDS = re.compile(rb"[\r\n]*")
_HEAD_END = re.compile(rb"\n\r?\n|\0")
_CONTENT_LENGTH = re.compile(rb"\ncontent-length:([0-9]+)")
_ESCAPE = re.compile(r"\\.?", re.DOTALL)
_UNESCAPED = {"\\n": "\n", "\\r": "\r", "\\c": ":", "\\\\": "\\"}
_SPECIAL = re.compile(r"[\\\r\n:\0]")
# No version can escape NUL, nor 1.0 a line end. Stand-ins keep them from ending the header.
_STAND_INS = {"\n": "\\n", "\r": "\\r", "\0": "\ufffd"}
_ESCAPES = {
    "1.0": str.maketrans(_STAND_INS),
    "1.1": str.maketrans({"\n": "\\n", ":": "\\c", "\\": "\\\\", "\0": "\ufffd"}),
    "1.2": str.maketrans(_STAND_INS | {":": "\\c", "\\": "\\\\"}),
}


@dataclass(slots=True)
class Frame:
    command: str
    headers: dict[str, str]
    body: bytes = b""

    def required(self, name: str) -> str:
        value = self.headers.get(name)
        if value is None:
            raise Refused(Code.MALFORMED, f"{self.command} must have a '{name}' header")
        return value

    def flag(self, name: str, default: bool = False) -> bool:
        value = self.headers.get(name)
        if value is None:
            return default
        if value.lower() not in ("true", "false"):
            raise Refused(Code.INVALID, f"header '{name}' must be true or false")
        return value.lower() == "true"

    def number(self, name: str) -> int | None:
        value = self.headers.get(name)
        if value is None:
            return None
        number = whole_number(value)
        if number is None:
            raise Refused(Code.INVALID, f"header '{name}' must be a whole number, 0 or more")
        return number


def whole_number(text: str) -> int | None:
    text = text.strip(" ")
    return int(text) if text.isascii() and text.isdigit() and len(text) <= 18 else None


def checked_id(text: str) -> str:
    """For names that a client chooses and the connection keeps."""
    if len(text.encode()) > ID_BYTES_MAX:
        raise Refused(Code.TOO_LARGE, f"an id exceeds {ID_BYTES_MAX} bytes")
    return text


def skip_line_ends(data: bytes, at: int) -> int:
    """Passes heart-beats, and the line ends that may follow a frame."""
    match = _LINE_ENDS.match(data, at)
    return match.end() if match else at


def read_head(data: bytes, at: int, version: Version | None) -> tuple[Frame, int] | None:
    """The frame at `at` without its body, and where that starts. None if more must come.

    Errors quote no header, since one may be a password.
    """
    found = _HEAD_END.search(data, at, at + HEAD_BYTES_MAX)
    if found is None:
        if len(data) - at >= HEAD_BYTES_MAX:
            raise Refused(Code.TOO_LARGE, f"a frame's headers exceed {HEAD_BYTES_MAX} bytes")
        return None
    if found[0] == b"\0":
        raise Refused(Code.MALFORMED, "a frame ended before the blank line after its headers")
    try:
        text = data[at : found.start()].decode()
    except UnicodeDecodeError:
        raise Refused(Code.MALFORMED, "a frame's headers are not valid UTF-8") from None
    if "\r" in text:
        text = text.replace("\r\n", "\n").removesuffix("\r")
    command, *lines = text.split("\n", HEADERS_MAX + 1)
    if len(lines) > HEADERS_MAX:
        raise Refused(Code.TOO_LARGE, f"a frame has more than {HEADERS_MAX} headers")
    # Of the two ways to log in, only CONNECT is exempt from escaping.
    escaped = "\\" in text and (version != "1.0" if version else command == "STOMP")
    return Frame(command, read_headers(lines, escaped)), found.end()


def read_headers(lines: list[str], escaped: bool) -> dict[str, str]:
    """Of a repeated header, the first counts."""
    headers: dict[str, str] = {}
    for line in lines:
        name, colon, value = line.partition(":")
        if not colon or not name:
            raise Refused(Code.MALFORMED, "a header is not of the form name:value")
        if escaped:
            name, value = _ESCAPE.sub(_unescape, name), _ESCAPE.sub(_unescape, value)
        if name not in headers:
            headers[name] = value
    return headers


def _unescape(match: re.Match[str]) -> str:
    character = _UNESCAPED.get(match[0])
    if character is None:
        raise Refused(Code.MALFORMED, "a header has an undefined escape; write a backslash twice")
    return character


def escape(text: str, version: Version) -> str:
    return text.translate(_ESCAPES[version]) if _SPECIAL.search(text) else text


def header_lines(headers: Iterable[tuple[str, str]], version: Version) -> bytes:
    """Each header behind a line feed."""
    lines = []
    for name, value in headers:
        # In 1.0 a colon would end the name early, and so could forge another header.
        name = escape(name, version).replace(":", "\\c")
        lines.append(f"\n{name}:{escape(value, version)}")
    return "".join(lines).encode(errors="replace")


def build(command: str, headers: dict[str, str], version: Version, body: bytes = b"") -> bytes:
    length = b"\ncontent-length:%d" % len(body) if body else b""
    lines = header_lines(headers.items(), version)
    return b"%b%b%b\n\n%b\0" % (command.encode(), lines, length, body)


def split_written(data: bytes) -> Iterator[bytes]:
    """The frames and heart-beats in something that we wrote."""
    at = 0
    while at < len(data):
        if data[at] == 10:
            end = at + 1
        else:
            head_end = data.index(b"\n\n", at)
            length = _CONTENT_LENGTH.search(data, at, head_end)
            end = head_end + 3 + (int(length[1]) if length else 0)
        yield data[at:end]
        at = end
