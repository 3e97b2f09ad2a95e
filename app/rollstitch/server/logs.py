"""Logs as JSON Lines on stderr. Whatever is passed as ``extra`` becomes a field."""

import logging
from datetime import UTC, datetime

import orjson

_NOT_EXTRA = {*vars(logging.makeLogRecord({})), "message", "color_message"}


class _JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        fields = {
            "time": datetime.fromtimestamp(record.created, UTC),
            "level": record.levelname.lower(),
            "logger": record.name,
            "event": record.getMessage(),
            **{name: value for name, value in vars(record).items() if name not in _NOT_EXTRA},
        }
        if record.exc_info:
            fields["exception"] = self.formatException(record.exc_info)
        return orjson.dumps(fields, default=str).decode()


def log_as_json(level: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonLines())
    logging.basicConfig(handlers=[handler], level=max(logging.WARNING, logging.getLevelName(level.upper())), force=True)
    logging.captureWarnings(True)
    logging.getLogger("rollstitch").setLevel(level.upper())
