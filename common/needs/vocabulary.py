"""Knows which spellings of keys and values mean the same, and which keys are not matched at all."""

from collections.abc import Iterable, Mapping

RESOURCE_PREFIX = "resources:"
DEVICE_PREFIX = "device:"
ID = "id"
POOL = "pool"
CPU, MEMORY = "resources:cpu", "resources:memory"
IMAGE, SECRET = "container-image", "secret"
GRACE = "termination-grace-period"
WORKER_KEY, WORKER_PROTOCOL = "persistentWorkerKey", "persistentWorkerProtocol"

PASS_THROUGH = frozenset(
    {"unixUID", "unixGID", "network", "dockerNetwork", "recycle-runner", WORKER_KEY, WORKER_PROTOCOL}
)
# Image names contain operator characters.
LITERAL_KEYS = frozenset({IMAGE})
# Repeating one of these offers alternatives. Repeating any other key, `ISA` too, asks for all.
ANY_OF_SPELLINGS = frozenset({"os", "isa", "Arch", "OSFamily"})

_KEY_ALIASES = {"OSFamily": "os", "ISA": "isa", "Arch": "isa"}
_CASELESS_KEYS = frozenset({"os", "isa"})
_VALUE_ALIASES = {
    "os": {
        "macos": ("darwin", "osx", "macosx", "mac"),
        "windows": ("win", "win32", "win64"),
    },
    "isa": {
        "x86-64": ("x86_64", "amd64", "x64"),
        "x86-32": ("x86_32", "x86", "i386", "i686", "386"),
        "arm-a64": ("aarch64", "arm64"),
        "arm-a32": ("aarch32", "arm", "arm32", "armv7", "armv7l"),
        "power-isa-le": ("ppc64le",),
        "power-isa-be": ("ppc64",),
        "rv64g": ("riscv64",),
    },
}


class Vocabulary:
    """The built-in words, plus what the configuration adds. They apply to jobs and bots alike."""

    def __init__(
        self,
        pass_through: Iterable[str] = (),
        key_aliases: Mapping[str, str] | None = None,
        value_aliases: Mapping[str, Mapping[str, str]] | None = None,
        *,
        reads_foreign_keys: bool = True,
    ) -> None:
        self.reads_foreign_keys = reads_foreign_keys
        self.pass_through = PASS_THROUGH | frozenset(pass_through)
        self._keys = _KEY_ALIASES | {alias: _KEY_ALIASES.get(key, key) for alias, key in (key_aliases or {}).items()}
        self._values = {
            (key, alias): value
            for key, values in _VALUE_ALIASES.items()
            for value, aliases in values.items()
            for alias in aliases
        }
        for spelling, added in (value_aliases or {}).items():
            key = self.key(spelling)
            for alias, value in added.items():
                self._values[key, alias.lower() if key in _CASELESS_KEYS else alias] = self.value(key, value)

    def has_meaning(self, spelling: str) -> bool:
        """Whether the key is built in or configured. That comes before what it means to another server."""
        return spelling in self._keys or spelling in self.pass_through or spelling in (POOL, IMAGE)

    def key(self, spelling: str) -> str:
        return self._keys.get(spelling, spelling)

    def value(self, key: str, spelling: str) -> str:
        """`key` is already canonical."""
        if key in _CASELESS_KEYS:
            spelling = spelling.lower()
        return self._values.get((key, spelling), spelling)
