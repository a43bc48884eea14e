"""The daemon. Cuts flow from the feed through the router to one worker a view, which runs and commits."""

from materializer.daemon.lifecycle import Materializer

__all__ = ["Materializer"]
