"""gpuloom's version. pyproject.toml reads it from here, so it is right in an uninstalled checkout too."""

VERSION = "0.2.0"
