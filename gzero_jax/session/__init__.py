"""What commands share: opening a model, checking a user's rows, opening a run, and setting up evaluation."""
