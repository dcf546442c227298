"""The loop, and the opening of the runs that it plays. Start at `loop.py`."""
