"""The engine moves a view from cut to cut. It knows no operator by name.

A change makes keys dirty. The server evaluates a node for its dirty keys, and the engine compares the answer
with the node's last output. The difference makes keys dirty in the nodes that read it. The last node's
difference is what readers get.

`step.py` computes those writes, `committer.py` commits them, and `engine.py` has them take turns. `build/`
has the server fill a large view's tables and rows. `state.py` is all that lasts from one step to the next.
"""

from materializer.engine.costs import Costs
from materializer.engine.engine import Engine
from materializer.engine.failures.diagnosis import Diagnosis
from materializer.engine.freezer import Freezer
from materializer.engine.inputs import InputRows
from materializer.engine.limits import StepLimits
from materializer.engine.progress import Progress, progress_of
from materializer.engine.request import StepRequest
from materializer.engine.signals import BadData, Rebuild, Replan, StepTooLarge

__all__ = [
    "BadData",
    "Costs",
    "Diagnosis",
    "Engine",
    "Freezer",
    "InputRows",
    "Progress",
    "Rebuild",
    "Replan",
    "StepLimits",
    "StepRequest",
    "StepTooLarge",
    "progress_of",
]
