"""One contender's turn, in a process of its own, so that its memory and its threads are its own."""

import importlib
import json
import sys
from pathlib import Path

from benchmarks.memory import peak_gb
from benchmarks.speed.workloads import RandomWorkload, Workload

if __name__ == "__main__":
    turn = json.loads(sys.argv[1])
    output = Path(sys.argv[2])
    module, function = turn["function"].split(".")
    contender = getattr(importlib.import_module(f"benchmarks.speed.{module}"), function)
    workload = Workload if turn["workload"]["data"] else RandomWorkload
    figures = contender(workload(**turn["workload"]), **turn["settings"])
    output.write_text(json.dumps({"peak_gb": peak_gb(of_children=module == "on_llama_cpp")} | figures))
