"""View files, in YAML, Extended JSON or mongosh, to view documents."""

from materializer.files.reader import ViewFile, read_views

__all__ = ["ViewFile", "read_views"]
