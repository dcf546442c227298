"""The failures that reach people as a message instead of a traceback."""


class UserError(Exception):
    """Something the user can mend. The message names the cause and the fix; the exit status is 2."""
