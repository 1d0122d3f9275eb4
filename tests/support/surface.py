"""Describes everything that users' programs and stored data depend on, as the text of the files in `tests/golden/`.

Types are described by their field paths and not by class names, so renaming an internal class changes nothing here.
`make golden` runs this module to write the files again.
"""

import inspect
import re
import sys
from pathlib import Path

import click
import msgspec
from msgspec import inspect as types

import stallwatch
from stallwatch import wire
from stallwatch.analyzers.engine.tracker import Entry
from stallwatch.analyzers.registry import CASES
from stallwatch.cli import main
from stallwatch.cli.pages import page_json
from stallwatch.config import Config
from stallwatch.daemon.history import storefile
from stallwatch.daemon.history.controls import Controls
from stallwatch.daemon.metrics.catalogue import METRICS, PREFIX
from stallwatch.probes.registry import PROBES
from stallwatch.samples import OWN_THREADS
from stallwatch.schema.acceptance import Accepted, Reference
from stallwatch.schema.differences import Difference
from stallwatch.schema.fleets import Fleet
from stallwatch.schema.history import Digest, Tick
from stallwatch.schema.placements import Placement
from support.command import PROJECT

GOLDEN = PROJECT / "tests/golden"
PUBLIC_JSON = {
    "verdict": stallwatch.Verdict,
    "answer": stallwatch.Answer,
    "status": stallwatch.Status,
    "pin": stallwatch.Pin,
    "accept": Accepted,
    "diff": Difference,
    "fleet": Fleet,
    "place": Placement,
}


class Shapes:
    """Lists the fields of types, one to a line. A type that was listed before is given by its first path."""

    def __init__(self, listed_elsewhere=None):
        self.lines = []
        self._paths = {kind: name for name, kind in (listed_elsewhere or {}).items()}

    def add(self, roots):
        for name, kind in roots.items():
            self._field(name, types.type_info(kind), "")
        return self.lines

    def _field(self, path, info, default):
        position = len(self.lines)
        self.lines.insert(position, f"{path}: {self._type(path, info)}{default}")

    def _type(self, path, info):
        match info:
            case types.Metadata():
                return self._type(path, info.type)
            case types.UnionType():
                return " | ".join(sorted(self._type(path, one) for one in sorted(info.types, key=_tag)))
            case types.LiteralType():
                return " | ".join(sorted(map(repr, info.values)))
            case types.VarTupleType() | types.ListType():
                return f"list of ({self._type(path + '[]', info.item_type)})"
            case types.TupleType():
                return f"[{', '.join(self._type(f'{path}[{n}]', one) for n, one in enumerate(info.item_types))}]"
            case types.DictType():
                return f"map of {self._type(path, info.key_type)} to ({self._type(path + '{}', info.value_type)})"
            case types.StructType() | types.NamedTupleType():
                return self._object(path, info)
        bounds = (name for name in ("gt", "ge", "lt", "le") if getattr(info, name, None) is not None)
        kind = type(info).__name__.removesuffix("Type").lower()
        return " ".join([kind, *(f"{name} {getattr(info, name):g}" for name in bounds)])

    def _object(self, path, info):
        if info.cls in self._paths:
            return f"<{self._paths[info.cls]}>"
        path = self._paths[info.cls] = f"{path}({_tag(info)})" if _tag(info) else path
        for field in info.fields:
            self._field(f"{path}.{field.encode_name}", field.type, _default(field))
        if getattr(info, "array_like", True):
            return "array"
        return f"{info.tag_field}={info.tag}" if info.tag else "object"


def _tag(info):
    return getattr(info, "tag", None) or ""


def _default(field):
    if field.required:
        return ""
    value = field.default if field.default_factory is msgspec.NODEFAULT else field.default_factory()
    return " = its defaults" if isinstance(value, msgspec.Struct) else f" = {msgspec.json.encode(value).decode()}"


def python_names():
    def signature(function):
        return re.sub(r"\b(?:\w+\.)+(?=[A-Z])", "", str(inspect.signature(function)))  # with no module names

    for name in stallwatch.__all__:
        value = getattr(stallwatch, name)
        if not inspect.isclass(value):
            yield name
            continue
        yield f"{name}({', '.join(base.__name__ for base in value.__bases__)})"
        if issubclass(value, msgspec.Struct):
            yield f"    fields: {', '.join(value.__struct_fields__)}"
        for member, code in sorted(vars(value).items()):
            if isinstance(code, property):
                yield f"    {member}: property"
            elif inspect.isfunction(code) and not re.fullmatch(r"_(?!_(init|enter|exit)__).*", member):
                yield f"    {member}{signature(code)}"


def json_output():
    yield from Shapes().add(PUBLIC_JSON)
    yield f"explain: {', '.join(page_json(CASES['cpu-quota']))}"


def socket_messages():
    for name in ("PROTOCOL", "DEFAULT_SOCKET", "MAX_REQUEST_BYTES"):
        yield f"{name.lower()} = {getattr(wire, name)}"
    yield from Shapes(PUBLIC_JSON).add({"request": wire.Request, "reply": wire.Reply})


def stored_data():
    yield from storefile.SCHEMA.strip().splitlines()
    yield f"whom, of a wait for the rank's own threads = {OWN_THREADS!r}"
    blobs = {"run": storefile.Run, "tick": Tick, "digest": Digest, "entry": Entry}
    yield from Shapes(PUBLIC_JSON | {"config": Config}).add(blobs | {"controls": Controls, "reference": Reference})


def config_keys():
    yield from Shapes().add({"config": Config} | {f"cases.{case.id}": case.limits for case in CASES.values()})
    yield from sorted(f"probes.{probe.name}" for probe in PROBES)


def metrics():
    return (f"{PREFIX}{name}{{{','.join(one.labels)}}} {one.kind}" for name, one in METRICS.items())


def help_pages(command=main.stallwatch, name="stallwatch", parent=None):
    context = click.Context(command, parent, name, **command.context_settings | {"terminal_width": 100})
    yield command.get_help(context) + "\n"
    if isinstance(command, click.Group):
        for child in command.list_commands(context):
            yield from help_pages(command.get_command(context, child), child, context)


PARTS = {
    "python.txt": python_names,
    "json.txt": json_output,
    "socket.txt": socket_messages,
    "stored.txt": stored_data,
    "config.txt": config_keys,
    "metrics.txt": metrics,
    "help.txt": help_pages,
}


if __name__ == "__main__":
    for name, lines in PARTS.items():
        Path(sys.argv[1], name).write_text("\n".join(lines()).rstrip() + "\n")
