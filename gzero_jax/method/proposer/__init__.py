"""Phase 1: GRPO on the Proposer, and its reward."""
