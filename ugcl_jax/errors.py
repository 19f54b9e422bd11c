"""What the package raises and warns."""


class InputError(ValueError):
    """A mistake that the user can mend. Its one line names the cause and the way out."""


class TrainingError(RuntimeError):
    """A loss or a state turned non-finite. Its one line says where."""


class UgclWarning(UserWarning):
    """The work goes on, but something was skipped, filled in or looks doubtful."""
