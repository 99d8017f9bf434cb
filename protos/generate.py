"""Regenerates the stubs in this folder. Run by `make protos`; needs the `dev` extra."""

import re
import sys
import tempfile
from importlib.resources import files
from pathlib import Path

# protoc makes each stub refuse any protobuf older than itself, though the stubs use nothing that is new. Without that
# check, Matchyard installs beside programs that hold protobuf back. `.ci/test-lowest` tests the oldest that we allow.
_VERSION_CHECK = re.compile(
    r"^from google\.protobuf import runtime_version .*?\n|^_runtime_version\.Validate.*?^\)\n", re.M | re.S
)


def generate(source: Path, target: Path) -> None:
    """Compiles every `.proto` in `source` into `target`, with relative imports between them."""
    from grpc_tools import protoc  # type: ignore[import-untyped]

    common_protos = Path(str(files("google.rpc").joinpath("status.proto"))).parents[2]
    plugin = Path(sys.executable).with_name("protoc-gen-mypy")
    with tempfile.TemporaryDirectory() as scratch:
        # The prefix keeps our file names apart from other copies of these protocols in one process.
        arguments = [
            "protoc",
            f"-Imatchyard/protos={source}",
            f"-I{files('grpc_tools') / '_proto'}",
            f"-Igoogle/longrunning/operations.proto={common_protos}/google/longrunning/operations_proto.proto",
            f"-I{common_protos}",
            f"--plugin=protoc-gen-mypy={plugin}",
            f"--python_out={scratch}",
            f"--mypy_out=quiet:{scratch}",
            *(f"matchyard/protos/{path.name}" for path in sorted(source.glob("*.proto"))),
        ]
        if protoc.main(arguments):
            raise SystemExit("protoc failed")
        for stub in Path(scratch, "matchyard", "protos").iterdir():
            text = re.sub(r"^from matchyard\.protos import", "from . import", stub.read_text(), flags=re.M)
            (target / stub.name).write_text(_VERSION_CHECK.sub("", text))


if __name__ == "__main__":
    generate(Path(__file__).parent, Path(__file__).parent)
