"""YAML 1.2 to BSON values.

Values are built from the parser's events, so that the limits hold before an alias is expanded and every
fault has a place. No tag constructs an object.
"""

import re
from collections.abc import Iterator
from typing import Any

from ruamel.yaml import YAML, events
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.reader import ReaderError

from materializer.literals.extended_json import unwrap
from materializer.literals.limits import Expansion, check_depth, check_size
from materializer.literals.text import Literal, Place, Refusal, check_key, join_surrogates, normalize
from materializer.literals.yaml_scalars import (
    NO_BREAK_SPACE,
    STRAY_NO_BREAK_SPACE,
    TAG_PREFIX,
    refuse_typography,
    resolve,
)

_SYNTAX_ADVICE = "Indent with spaces, not tabs, and quote a text that holds any of : # { } [ ] , & * @ %."


def parse_yaml(text: str, name: str) -> Any:
    """The value of a text with one YAML document, or None if it is empty. Raises ViewError with the place."""
    documents = parse_yaml_documents(text, name)
    if len(documents) > 1:
        raise documents[1].place.refuse("A second YAML document starts here.", "Join it with the first.")
    return documents[0].value if documents else None


def parse_yaml_documents(text: str, name: str) -> list[Literal]:
    """Every document that is not empty."""
    text = normalize(text, name)
    check_size(text, name)
    return [document for document in _Reader(text, name).documents() if document.value is not None]


class _Reader:
    def __init__(self, text: str, name: str) -> None:
        self._name = name
        self._events = self._parse(text)
        self._anchors: dict[str, Any] = {}
        self._expansion = Expansion()
        self._item_places: list[Place] = []

    def documents(self) -> Iterator[Literal]:
        for event in self._events:
            if isinstance(event, events.DocumentStartEvent):
                if event.version not in (None, (1, 2)):
                    raise self._place(event).refuse("Only YAML 1.2 is read.", "Remove the %YAML line.")
                self._anchors, self._item_places = {}, []
                root = next(self._events)
                yield Literal(self._value(root, 0), self._place(root), tuple(self._item_places))

    def _parse(self, text: str) -> Iterator[Any]:
        place = Place(self._name)
        try:
            for event in YAML(typ="safe", pure=True).parse(text):
                place = self._place(event)
                yield event
        except MarkedYAMLError as error:
            mark = error.problem_mark or error.context_mark
            if stray := STRAY_NO_BREAK_SPACE.search(text, 0, mark.index + 1):
                raise Place.after(self._name, text[: stray.end() - 1]).refuse(*NO_BREAK_SPACE) from None
            place = Place(self._name, mark.line + 1, mark.column + 1)
            raise place.refuse(f"The YAML is not valid: {_problem(error)}.", _SYNTAX_ADVICE) from None
        except ReaderError as error:
            place = Place.after(self._name, text[: error.position])
            raise place.refuse("YAML does not allow this control character.", "Remove it.") from None
        except (AssertionError, ValueError, OverflowError):
            # ruamel.yaml lets these out for an unknown %YAML version and for an escape past U+10FFFF.
            raise place.refuse("An escape or a %YAML line after this is not valid.", "Correct it.") from None

    def _value(self, event: Any, depth: int) -> Any:
        try:
            if isinstance(event, events.AliasEvent):
                return self._alias(event.anchor, depth)
            self._anchors.pop(event.anchor, None)
            if isinstance(event, events.ScalarEvent):
                value = resolve(join_surrogates(event.value), plain=event.style is None, tag=event.tag)
            else:
                value = self._collection(event, depth + 1)
        except Refusal as refusal:
            raise refusal.at(self._place(event)) from None
        if event.anchor is not None:
            self._anchors[event.anchor] = value
        return value

    def _alias(self, anchor: str, depth: int) -> Any:
        if anchor not in self._anchors:
            raise Refusal(
                "This alias has no anchor that ends before it.",
                "Define the anchor above, or quote a text that starts with *.",
            )
        return self._expansion.copy(self._anchors[anchor], depth)

    def _collection(self, start: Any, depth: int) -> Any:
        check_depth(depth)
        is_mapping = isinstance(start, events.MappingStartEvent)
        if start.tag not in (None, TAG_PREFIX + ("map" if is_mapping else "seq")):
            raise Refusal("This tag is unknown or does not fit its value.", "Remove it.")
        if is_mapping:
            return unwrap(self._mapping(start, depth))
        items = []
        for event in self._children():
            if depth == 1:
                self._item_places.append(self._place(event))
            items.append(self._value(event, depth))
        return items

    def _mapping(self, start: Any, depth: int) -> dict[str, Any]:
        own: dict[str, Any] = {}
        document: dict[str, Any] = {}
        for event in self._children():
            try:
                key = _key(event)
                check_key(key, own)
                value_event = next(self._events)
                if start.flow_style and _is_absent(value_event):
                    raise Refusal(
                        "This key has no value.",
                        "Put a space after its colon, write null, or quote a text that holds a comma.",
                    )
                own[key] = self._value(value_event, depth)
                if key == "<<" and event.style is None:
                    _merge(document, own[key])
                else:
                    document[key] = own[key]
            except Refusal as refusal:
                raise refusal.at(self._place(event)) from None
        return document

    def _children(self) -> Iterator[Any]:
        while not isinstance(event := next(self._events), events.CollectionEndEvent):
            yield event

    def _place(self, event: Any) -> Place:
        return Place(self._name, event.start_mark.line + 1, event.start_mark.column + 1)


def _key(event: Any) -> str:
    """A key is the text as typed, since BSON has no other keys: `2025:` and `null:` name fields."""
    if not isinstance(event, events.ScalarEvent):
        raise Refusal("This key is not a text.", "Quote it, or remove the extra brackets.")
    if event.style is None:
        refuse_typography(event.value)
    return join_surrogates(event.value)


def _is_absent(event: Any) -> bool:
    return isinstance(event, events.ScalarEvent) and event.style is None and not event.value


def _merge(document: dict[str, Any], merged: Any) -> None:
    for other in merged if isinstance(merged, list) else [merged]:
        if not isinstance(other, dict):
            raise Refusal("<< merges only mappings.", "Give it the alias of a mapping, or a list of them.")
        for key, value in other.items():
            document.setdefault(key, value)


def _problem(error: MarkedYAMLError) -> str:
    """Without the excerpt or the tag of str(error): in a configuration file either may be a password."""
    problem = re.sub(r" '!.*'", "", str(error.problem))
    if error.context and error.context_mark:
        return f"{problem}, {error.context} from line {error.context_mark.line + 1}"
    return problem
