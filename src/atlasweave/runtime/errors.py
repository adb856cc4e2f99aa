"""The error that users are meant to read."""


class InputError(ValueError):
    """Bad input. The message names the file, the cause and the way out."""


def require_positive(options: object, *names: str) -> None:
    for name in names:
        if (value := getattr(options, name)) is not None and value <= 0:
            raise InputError(f"Option {name} must be above 0, not {value}.")
