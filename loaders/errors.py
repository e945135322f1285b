"""The base classes of the errors that are shown to users."""


class GpuloomError(Exception):
    """A failure whose message names the cause and the remedy. It is shown as it is, with no traceback."""


class ModelFolderError(GpuloomError):
    """A model's files are missing, damaged, or of a kind that gpuloom does not run."""
