"""Regenerates the stubs in this folder. Run by `make protos`; needs the `dev` extra.

protoc parses the `.proto` files and writes the `.pyi` files. The `*_pb2.py` modules are written here, for the reason
that `loading.py` gives. Unlike protoc's, they also accept a protobuf that is older than the compiler.
"""

import re
import sys
import tempfile
from collections.abc import Iterable, Iterator
from importlib.resources import files
from pathlib import Path

from google.protobuf.descriptor_pb2 import DescriptorProto, FileDescriptorProto, FileDescriptorSet

from matchyard.protos.loading import PREFIX

# Our own files that take the place of Google's, by the name under which they are imported.
_STAND_INS = {
    "google/longrunning/operations.proto": "operations.proto",
    "google/rpc/error_details.proto": "error_details.proto",
}
_MODULE = '''"""Generated from {source} by `make protos`. Do not edit."""

{imports}
from .loading import load as _load

_load(
    globals(),
    unchanged={unchanged!r},
    prefixed={prefixed!r},
)
'''


def generate(source: Path, target: Path) -> None:
    """Compiles every `.proto` in `source` into `target`, with relative imports between them."""
    from grpc_tools import protoc  # type: ignore[import-untyped]

    own = sorted(path.name for path in source.glob("*.proto") if path.name not in _STAND_INS.values())
    sources = {f"matchyard/protos/{name}": name for name in own} | _STAND_INS
    common_protos = Path(str(files("google.rpc").joinpath("status.proto"))).parents[2]
    plugin = Path(sys.executable).with_name("protoc-gen-mypy")
    with tempfile.TemporaryDirectory() as scratch:
        arguments = [
            "protoc",
            *(f"-I{name}={source / file_name}" for name, file_name in sources.items()),
            f"-I{files('grpc_tools') / '_proto'}",
            f"-I{common_protos}",
            f"--plugin=protoc-gen-mypy={plugin}",
            f"--descriptor_set_out={scratch}/descriptors",
            f"--mypy_out=quiet:{scratch}",
            *sources,
        ]
        if protoc.main(arguments):
            raise SystemExit("protoc failed")
        parsed = FileDescriptorSet.FromString(Path(scratch, "descriptors").read_bytes()).file
        for stub in Path(scratch).rglob("*.pyi"):
            text = re.sub(r"^from matchyard\.protos import", "from . import", stub.read_text(), flags=re.M)
            (target / stub.name).write_text(text)
    standard_names = {name for file in parsed if _is_standard(file) for name in _type_names(file)}
    for file in parsed:
        for message in _messages(file.message_type):
            for field in message.field:
                field.ClearField("json_name")  # protobuf derives it.
        text = _MODULE.format(
            source=sources[file.name],
            imports="\n".join(_import(name, is_ours=name in sources) for name in file.dependency),
            unchanged=file.SerializeToString(),
            prefixed=_prefixed(file, standard_names).SerializeToString(),
        )
        (target / f"{Path(file.name).stem}_pb2.py").write_text(text)


def _import(name: str, *, is_ours: bool) -> str:
    path = Path(name)
    return f"from {'.' if is_ours else '.'.join(path.parent.parts)} import {path.stem}_pb2 as _{path.stem}_pb2"


def _is_standard(file: FileDescriptorProto) -> bool:
    """Whether another package may define the same names."""
    return not file.package.startswith("matchyard.")


def _messages(messages: Iterable[DescriptorProto]) -> Iterator[DescriptorProto]:
    for message in messages:
        yield message
        yield from _messages(message.nested_type)


def _type_names(file: FileDescriptorProto) -> list[str]:
    names = [message.name for message in file.message_type] + [enum.name for enum in file.enum_type]
    return [f".{file.package}.{name}." for name in names]


def _prefixed(unchanged: FileDescriptorProto, standard_names: set[str]) -> FileDescriptorProto:
    """The copy for the default pool."""

    def renamed(name: str) -> str:
        return f".{PREFIX}{name[1:]}" if f"{name}.".startswith(tuple(standard_names)) else name

    file = FileDescriptorProto.FromString(unchanged.SerializeToString())
    file.name = _file_name(file.name)
    file.dependency[:] = [_file_name(name) for name in file.dependency]
    if _is_standard(file):
        file.package = PREFIX + file.package
    for message in _messages(file.message_type):
        for field in message.field:
            if field.type_name:
                field.type_name = renamed(field.type_name)
    for service in file.service:
        for method in service.method:
            method.input_type, method.output_type = renamed(method.input_type), renamed(method.output_type)
    return file


def _file_name(name: str) -> str:
    return f"matchyard/protos/{_STAND_INS[name]}" if name in _STAND_INS else name


if __name__ == "__main__":
    generate(Path(__file__).parent, Path(__file__).parent)
