"""What the log may say of an error. A server's message can quote a document, and logs are kept for long."""

import traceback

from pymongo.errors import OperationFailure

from materializer.errors import ViewError
from storage.errors import Overtaken
from storage.server.faults import ATLAS_ERROR, Fault, code_of, fault_of, is_from_the_driver, message_of

_OF_THE_DATA = (Fault.OF_THE_VIEW, Fault.TOO_LARGE)


def told(error: BaseException) -> str:
    """The error's own words if they are about the server, and else only its kind."""
    if isinstance(error, ViewError):
        return error.code
    fault, kind = fault_of(error), type(error).__name__
    if isinstance(error, OperationFailure) and code_of(error) != ATLAS_ERROR:
        is_plain = fault not in (*_OF_THE_DATA, Fault.UNKNOWN)
        name = (error.details or {}).get("codeName", kind)
        return message_of(error) if is_plain else f"{name} ({code_of(error)})"
    is_plain = isinstance(error, Overtaken | OSError) or is_from_the_driver(error)
    return (message_of(error) if is_plain and fault not in _OF_THE_DATA else "") or kind


def crash(error: BaseException) -> dict[str, str]:
    """The fields of a log entry for an error that was not foreseen."""
    return {"error": told(error), "exception": "".join(traceback.format_tb(error.__traceback__))}
