"""Phase 3: the objectives that can train the Solver, one in each file."""
