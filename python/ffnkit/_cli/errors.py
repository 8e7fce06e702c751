class CommandError(Exception):
    """Something that the user can mend, shown as one line."""


def first_line(error: Exception) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[0]
