"""The one exception that Quench raises on purpose."""


class QuenchError(ValueError):
    """Bad input or a missing prerequisite. The message names the cause and the remedy."""
