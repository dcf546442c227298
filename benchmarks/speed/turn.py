"""One contender's turn, in a process of its own, so that its memory and its threads are its own."""

import importlib
import json
import sys
from pathlib import Path

from benchmarks.memory import peak_gb
from benchmarks.speed.workloads import Workload

if __name__ == "__main__":
    turn = json.loads(sys.argv[1])
    output = Path(sys.argv[2])
    module, function = turn["function"].split(".")
    contender = getattr(importlib.import_module(f"benchmarks.speed.{module}"), function)
    figures = contender(Workload(**turn["workload"]), **turn["settings"])
    output.write_text(json.dumps(figures | {"peak_gb": peak_gb(of_children=module == "on_llama_cpp")}))
