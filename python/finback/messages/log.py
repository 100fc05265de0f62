"""The form of every process's log: `[2026-01-31 12:00:00 worker 1] WARNING message`."""

import logging

BARE_LOGGER = "finback.json"  # its lines are for programs, and get no head


class _Formatter(logging.Formatter):
    """Names the level of warnings and errors only, so that they stand out."""

    def __init__(self, process_name: str) -> None:
        super().__init__(datefmt="%Y-%m-%d %H:%M:%S")
        self._process_name = process_name

    def formatMessage(self, record: logging.LogRecord) -> str:
        if record.name == BARE_LOGGER:
            return record.message
        mark = "ERROR " if record.levelno >= logging.ERROR else "WARNING " if record.levelno >= logging.WARNING else ""
        return f"[{self.formatTime(record, self.datefmt)} {self._process_name}] {mark}{record.message}"


def set_up_logging(name: str, level: str) -> None:
    """Sends this process's log to stderr. `level` applies to finback; libraries stay at warnings."""
    logging.basicConfig(handlers=[_handler(name)])
    logging.captureWarnings(True)
    logging.getLogger("finback").setLevel(level.upper())


def log_unless_configured(name: str) -> None:
    """For a process whose log is someone else's to set up, now or later. Until then finback's lines have this form."""
    logger = logging.getLogger("finback")
    if not logger.handlers:
        handler = _handler(name)
        handler.addFilter(lambda _: not logging.getLogger().handlers and logger.handlers == [handler])
        logger.addHandler(handler)


def _handler(name: str) -> logging.Handler:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(name))
    return handler
