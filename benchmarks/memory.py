"""Peak resident memory."""

import resource
import sys


def peak_gb(of_children: bool = False) -> float:
    peak = resource.getrusage(resource.RUSAGE_CHILDREN if of_children else resource.RUSAGE_SELF).ru_maxrss
    return peak * (1 if sys.platform == "darwin" else 1024) / 1e9  # Linux counts in KiB, and macOS in bytes.
