"""Orbax reports a failed read or write from each of its threads, with tracebacks. We explain it once."""

import functools
import logging
import sys


@functools.cache
def quieten_orbax() -> None:
    logging.getLogger("absl").addFilter(lambda record: "orbax" not in record.pathname)
    logging.getLogger("asyncio").addFilter(lambda record: "tensorstore" not in record.getMessage())
    report = sys.unraisablehook

    def unless_too_late(unraisable: "sys.UnraisableHookArgs") -> None:
        # Reads that were under way finish after the failed one has closed their event loop.
        if str(unraisable.exc_value) != "Event loop is closed":
            report(unraisable)

    sys.unraisablehook = unless_too_late
