"""Checks dashboards against the types of Grafana's Foundation SDK, made from Grafana's schema.

Every key must be one that the schema has, and every value of the type that it gives.
"""

import enum
import json
import re
import sys
import typing
from collections.abc import Iterator
from pathlib import Path

from grafana_foundation_sdk.cog import variants
from grafana_foundation_sdk.models import dashboard, prometheus


def snake_case(key: str) -> str:
    """Give the SDK's name for a JSON key."""
    return re.sub("(?<=[a-z])(?=[A-Z])", "_", key).lower()


def faults(value: object, kind: object, path: str) -> Iterator[str]:
    """Say where `value` is not of the type `kind`."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if kind is variants.Dataquery:
        kind = prometheus.Dataquery
    if kind is object:
        return
    if origin is typing.Union:
        attempts = (
            list(faults(value, option, path))
            for option in arguments
            if value is None or option is not type(None)
        )
        yield from min(attempts, key=len)
    elif origin is typing.Literal:
        if value not in arguments:
            yield f"{path}: {value!r} is none of {arguments}"
    elif origin is list and isinstance(value, list):
        for index, item in enumerate(value):
            yield from faults(item, arguments[0], f"{path}[{index}]")
    elif origin is dict and isinstance(value, dict):
        for key, item in value.items():
            yield from faults(item, arguments[1], f"{path}.{key}")
    elif isinstance(kind, enum.EnumMeta):
        if value not in [
            member.value for member in typing.cast("list[enum.Enum]", kind)
        ]:
            yield f"{path}: {value!r} is no {kind.__name__}"
    elif hasattr(kind, "to_json") and isinstance(value, dict):
        fields = typing.get_type_hints(kind)
        for key, item in value.items():
            # Names that Python has taken get a suffix.
            field = fields.get(snake_case(key), fields.get(f"{snake_case(key)}_val"))
            yield from (
                faults(item, field, f"{path}.{key}")
                if field
                else [f"{path}: unknown key {key}"]
            )
    elif type(value) is not kind and (type(value), kind) != (int, float):
        yield f"{path}: {value!r} is no {kind}"


def main() -> None:
    """Check the files that the arguments name."""
    found = [
        fault
        for name in sys.argv[1:]
        for fault in faults(
            json.loads(Path(name).read_bytes()), dashboard.Dashboard, name
        )
    ]
    sys.exit("\n".join(found) or None)


main()
