"""What stops a measurement."""

from loaders.errors import GpuloomError


class BenchError(GpuloomError):
    """The server cannot be timed as asked. No result is reported, rather than a wrong one."""
