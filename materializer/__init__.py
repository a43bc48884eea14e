"""Keeps MongoDB collections equal to aggregation pipelines.

PYTEST_DONT_REWRITE keeps pytest from warning, because of the plugin, if this was imported before it started.
"""

from materializer.client import Erasure, Explanation, Outcome, Verification, Views, ViewStorage
from materializer.clock import Clock
from materializer.daemon import Materializer
from materializer.errors import ConfigError, MaterializerError, ViewError
from materializer.settings import Settings
from materializer.targets.hints import ViewHint
from materializer.views.failure import Failure
from materializer.views.status import Status
from storage import Forbidden

__all__ = [
    "Clock",
    "ConfigError",
    "Erasure",
    "Explanation",
    "Failure",
    "Forbidden",
    "Materializer",
    "MaterializerError",
    "Outcome",
    "Settings",
    "Status",
    "Verification",
    "ViewError",
    "ViewHint",
    "ViewStorage",
    "Views",
]
