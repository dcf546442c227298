"""Resuming inside a stage: cached samples and scores, checkpoints between steps, and stages that new flags outdate."""
