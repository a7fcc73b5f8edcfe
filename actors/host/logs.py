"""Logging to standard error, plain or as JSON, with no way for a client's text to forge a line."""

import json
import logging
import re
import time

from keepwhile.actors.host.settings import Settings

_URL_PASSWORD = re.compile(r"(://[^\s:/@]*:)(?:[^\s/]*|[^\s@]*)@")
_KEYWORD_PASSWORD = re.compile(r"(password=)(?:'[^']*'|[^\s&]+)", re.IGNORECASE)


def mask_secrets(text: str) -> str:
    """Hide the passwords in URLs and connection strings."""
    return _KEYWORD_PASSWORD.sub(r"\1***", _URL_PASSWORD.sub(r"\1***@", text))


def one_line(text: str) -> str:
    """Make text safe to show: no secrets, line breaks, terminal escapes or direction marks."""
    text = mask_secrets(text)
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
        if traceback:
            fields["traceback"] = mask_secrets(traceback)
        return json.dumps(fields)


def configure_logging(settings: Settings, process_name: str) -> None:
    """Send this process's log to standard error. A second call replaces the first."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(process_name, as_json=settings.log_format == "json"))
    logging.basicConfig(level=settings.log_level.upper(), handlers=[handler], force=True)
    logging.captureWarnings(True)
