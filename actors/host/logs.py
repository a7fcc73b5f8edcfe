"""Logging to standard error, plain or as JSON. It never blocks, and no client can forge a line."""

import json
import logging
import os
import re
import select
import stat
import threading
import time
from collections import deque

from keepwhile.actors.host import audit
from keepwhile.actors.host.settings import Settings

_STANDARD_ERROR = 2
_BACKLOG_BYTES_MAX = 1024 * 1024
_FLUSH_SECONDS_MAX = 1.0
_URL_PASSWORD = re.compile(r"(://[^\s:/@]*:)(?:[^\s/]*|[^\s@]*)@")
_KEYWORD_PASSWORD = re.compile(r"(password=)(?:'[^']*'|[^\s&]+)", re.IGNORECASE)


def mask_secrets(text: str) -> str:
    """Hide the passwords in URLs and connection strings."""
    return _KEYWORD_PASSWORD.sub(r"\1***", _URL_PASSWORD.sub(r"\1***@", text))


def one_line(text: str) -> str:
    return printable(mask_secrets(text))


def printable(text: str) -> str:
    """Escape line breaks, terminal escapes and direction marks."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def _timestamp(record: logging.LogRecord) -> str:
    seconds = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(record.created))
    return f"{seconds}.{int(record.msecs):03}Z"


class _Formatter(logging.Formatter):
    def __init__(self, process_name: str, as_json: bool) -> None:
        super().__init__()
        self._process_name = process_name
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        traceback = self.formatException(record.exc_info) if record.exc_info else ""
        if self._as_json:
            return self._json(record, traceback)
        head = f"{_timestamp(record)} {record.levelname:<7} {self._process_name}"
        lines = [f"{head} {one_line(record.getMessage())}"]
        # An exception's text may quote a client, so no line of it starts where a record does.
        lines += [f"    | {one_line(line)}" for line in traceback.splitlines()]
        return "\n".join(lines)

    def _json(self, record: logging.LogRecord, traceback: str) -> str:
        fields = {
            "time": _timestamp(record),
            "level": record.levelname.lower(),
            "process": self._process_name,
            "pid": record.process,
            "logger": record.name,
            "message": mask_secrets(record.getMessage()),
        }
        fields |= getattr(record, "audit", {})
        if traceback:
            fields["traceback"] = mask_secrets(traceback)
        return json.dumps(fields)


class StandardError(logging.Handler):
    """Writes whole lines to standard error, without waiting for whoever reads it.

    A thread does the waiting. Lines that do not fit into its backlog are dropped, and the log says
    how many once the reader has caught up.
    """

    def __init__(self) -> None:
        super().__init__()
        self._changed = threading.Condition()
        self._backlog: deque[bytes] = deque()  # The first item is being written.
        self._backlog_bytes = self._dropped_lines = 0
        # A file has no reader to wait for, and written at once it has a killed process's last line.
        self._direct = _is_file(_STANDARD_ERROR)
        if not self._direct:
            threading.Thread(target=self._write_backlog, name="log", daemon=True).start()

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self.write(self._encode(record))
        except Exception:
            self.handleError(record)

    def _encode(self, record: logging.LogRecord) -> bytes:
        return f"{self.format(record)}\n".encode(errors="backslashreplace")

    def write(self, lines: bytes) -> None:
        if self._direct:
            _write_all(lines)
            return
        with self._changed:
            if self._dropped_lines or self._backlog_bytes >= _BACKLOG_BYTES_MAX:
                self._dropped_lines += lines.count(b"\n")
            else:
                self._append(lines)

    def _append(self, lines: bytes) -> None:
        self._backlog.append(lines)
        self._backlog_bytes += len(lines)
        self._changed.notify_all()

    def _write_backlog(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._backlog)
            _write_all(self._backlog[0])
            with self._changed:
                self._backlog_bytes -= len(self._backlog.popleft())
                if self._dropped_lines and not self._backlog:
                    self._append(self._encode(_dropped(self._dropped_lines)))
                    self._dropped_lines = 0
                self._changed.notify_all()

    def flush(self) -> None:
        """`logging` calls this when the process exits."""
        with self._changed:
            self._changed.wait_for(lambda: not self._backlog, _FLUSH_SECONDS_MAX)


def _dropped(lines: int) -> logging.LogRecord:
    text = "dropped %d lines of the log, because standard error was not read in time"
    return logging.LogRecord(__name__, logging.WARNING, __file__, 0, text, (lines,), None)


def _is_file(descriptor: int) -> bool:
    try:
        return stat.S_ISREG(os.fstat(descriptor).st_mode)
    except OSError:
        return False


def _write_all(data: bytes) -> None:
    while data:
        try:
            data = data[os.write(_STANDARD_ERROR, data) :]
        except BlockingIOError:
            select.select([], [_STANDARD_ERROR], [])
        except OSError:
            return  # Neither a full disk nor the loss of the reader may stop the broker.


def configure_logging(settings: Settings, process_name: str) -> StandardError:
    """Sends this process's log to standard error."""
    handler = StandardError()
    logging.basicConfig(handlers=[handler], force=True)
    apply_log_settings(handler, settings, process_name)
    logging.captureWarnings(True)
    return handler


def apply_log_settings(handler: StandardError, settings: Settings, process_name: str) -> None:
    handler.setFormatter(_Formatter(process_name, as_json=settings.log_format == "json"))
    logging.getLogger().setLevel(settings.log_level.upper())
    audit.choose(settings.audit_log)
