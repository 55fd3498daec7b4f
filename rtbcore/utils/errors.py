"""The exception for invalid user input, which the command prints without a traceback."""


class InputError(ValueError):
    """An invalid file, option or agent. The message names the location, the cause and the remedy.

    A message names an option as a Python caller writes it, in backticks: `split=`, `split=0.5`, `force=True`,
    `advertiser=ID` or `columns={"price": NAME}`. The command rewrites those as its flags: see `cli/views/flags.py`.
    """
