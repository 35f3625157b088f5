"""The ways in which a run ends early with a message in place of a traceback."""


class InputError(ValueError):
    """The recipe, or something that it names, is wrong."""


class RecordError(InputError):
    """A line or row of the data is wrong. All ranks meet it in the same step."""


class RunError(RuntimeError):
    """A run that began well has failed."""


class Interruption(RunError):
    """A rank has died, hung or lost its data source. Another attempt may get further."""
