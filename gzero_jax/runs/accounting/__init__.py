"""What a run has used: tokens, seconds and dollars."""
