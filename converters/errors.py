class InputError(Exception):
    """The input was refused. The message names the cause and the cure."""
