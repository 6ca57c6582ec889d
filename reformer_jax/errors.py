"""The one exception that stands for a user's mistake."""


class UserError(ValueError):
    """Bad input or settings. The message names the file, the place and the remedy.

    Commands print it without a traceback and exit with status 2.
    """
