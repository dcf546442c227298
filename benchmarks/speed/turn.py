"""One contender's turn, in a process of its own, so that its memory and its threads are its own."""

import importlib
import json
import resource
import sys
from pathlib import Path

from benchmarks.speed.workloads import Workload

if __name__ == "__main__":
    turn, output = json.loads(sys.argv[1]), Path(sys.argv[2])
    module, function = turn["function"].split(".")
    contender = getattr(importlib.import_module(f"benchmarks.speed.{module}"), function)
    figures = contender(Workload(**turn["workload"]), **turn["settings"])
    # llama.cpp works in a child process. Linux counts in KiB, and macOS in bytes.
    peak = resource.getrusage(resource.RUSAGE_CHILDREN if module == "on_llama_cpp" else resource.RUSAGE_SELF).ru_maxrss
    output.write_text(json.dumps(figures | {"peak_gb": peak * (1 if sys.platform == "darwin" else 1024) / 1e9}))
