"""Text to BSON values: Extended JSON, mongosh literals and YAML. Nothing is ever evaluated."""

from materializer.literals.javascript.moments import CALENDAR_ADVICE, Moment
from materializer.literals.javascript.script import Command, parse_script
from materializer.literals.limits import MAX_CHARACTERS
from materializer.literals.pipeline import is_json, parse_filter, parse_pipeline
from materializer.literals.text import Literal, Place
from materializer.literals.yaml import parse_yaml, parse_yaml_documents

__all__ = [
    "CALENDAR_ADVICE",
    "MAX_CHARACTERS",
    "Command",
    "Literal",
    "Moment",
    "Place",
    "is_json",
    "parse_filter",
    "parse_pipeline",
    "parse_script",
    "parse_yaml",
    "parse_yaml_documents",
]
