"""The cost model: a workload's hours and dollars on each machine. Only `plan` and `cost` import it."""
