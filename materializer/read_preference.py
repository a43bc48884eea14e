"""Reading a read preference that is written as in a URI.

>>> read_preference_of("secondary&readPreferenceTags=nodeType:ANALYTICS").document
{'mode': 'secondary', 'tags': [{'nodeType': 'ANALYTICS'}]}
"""

from typing import Any

from pymongo.errors import ConfigurationError
from pymongo.read_preferences import Nearest, Primary, PrimaryPreferred, Secondary, SecondaryPreferred
from pymongo.uri_parser import split_options

_MODES = {
    "primaryPreferred": PrimaryPreferred,
    "secondary": Secondary,
    "secondaryPreferred": SecondaryPreferred,
    "nearest": Nearest,
}
_OPTIONS = ("readpreference", "readpreferencetags", "maxstalenessseconds")
_LEAST_STALENESS = 90
_ADVICE = "write a mode and its tags as in a URI, such as secondary&readPreferenceTags=nodeType:ANALYTICS"


def read_preference_of(text: str) -> Any:
    """The driver's object. The mode may stand first, without `readPreference=`. Raises `ValueError`."""
    pairs = [pair.strip() for pair in text.strip().removeprefix("?").split("&")]
    pairs[0] = pairs[0] if "=" in pairs[0] else f"readPreference={pairs[0]}"
    if any(pair.partition("=")[0].lower() not in _OPTIONS for pair in pairs):
        raise ValueError(f"it has something other than a mode, tags and maxStalenessSeconds; {_ADVICE}")
    try:
        options = {name.lower(): value for name, value in split_options("&".join(pairs)).items()}
    except (ConfigurationError, ValueError, TypeError) as error:
        raise ValueError(f"{str(error).rstrip('.')}; {_ADVICE}") from None
    mode, tags, staleness = (options.get(name) for name in _OPTIONS)
    if mode == "primary" and len(options) == 1:
        return Primary()
    if mode not in _MODES:
        raise ValueError(f"tags and maxStalenessSeconds need a mode other than primary; {_ADVICE}")
    if staleness is not None and 0 < staleness < _LEAST_STALENESS:
        raise ValueError(f"maxStalenessSeconds must be at least {_LEAST_STALENESS}")
    return _MODES[mode](tags, staleness or -1)
