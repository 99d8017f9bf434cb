"""Takes secrets out of a build's text, by where they stand and by what they are called.

A secret that has been seen in a flag or a variable is also taken out wherever it turns up later. Only short hashes of
its words are remembered, so that they can be stored for a build that resumes at another server.
"""

import re
from collections.abc import Iterable
from hashlib import blake2b

from ...common.needs.masking import MASK, is_sensitive

SECRET_WORDS_MAX = 256

_SECRET_NAMES = r"passw(?:or)?d|passphrase|secret|token|credentials?|(?:api|access|private)[_-]?key|authorization"
_SECRET_NAME = re.compile(rf"{_SECRET_NAMES}|cookie|(?<![a-z])(?:auth|key|pass|pat|pw)(?![a-z])", re.I)
# These flags take NAME=VALUE.
_PAIR_FLAG = r"--\w{0,40}(?:_header|_env|exec_properties|define)"
_PAIR_OPTION = re.compile(rf"({_PAIR_FLAG}[= ][^=]*=|--test_arg[= ]).*", re.S)
# Where Bazel prints flags, it does not quote them. So a value runs up to the next flag.
_UP_TO_NEXT_FLAG = r"(?:(?! --).)*"
_VALUE = r"""'[^'\n]*'|"[^"\n]*"|(?:Basic )?\S+"""
_VARIABLE = r"(?m)^( {2,}(?!(?:PATH|PWD)=)\w{1,200}=)"
# The start of such a variable, whose value goes on in later lines.
UNFINISHED_VARIABLE = re.compile(rf"{_VARIABLE}'[^']*(?:'\\''[^']*)*\Z")
_PATTERNS = [
    re.compile(rf"({_PAIR_FLAG}[= ][^\s=]{{1,200}}=){_UP_TO_NEXT_FLAG}"),
    re.compile(rf"(--test_arg(?:=| (?!ha(?:s|ve) changed|and )))(?:--)?{_UP_TO_NEXT_FLAG}"),
    # A command's environment, as --verbose_failures and --subcommands print it.
    re.compile(rf"{_VARIABLE}(?:'[^']*'(?:\\''[^']*')*|.*)(?= \\$)"),
    re.compile(r"(://)[^/\s]{1,1000}(?=@)"),
    re.compile(r"\b(Bearer )[\w.~+/=-]{8,}"),
    re.compile(rf"""(?i)((?:{_SECRET_NAMES})(?:[_-]\w{{0,40}})?=)(?!=)(?:{_VALUE})"""),
]
# A common word such as `key` counts only in the name of a flag, a key of metadata or a variable in capitals.
_NAME = re.compile(
    r"--build_metadata[= ](?P<key>[^\s=]{1,200})=|(?<![\w-])(--[\w@/:.+-]{1,200})=|(?:-D|\b)([A-Z][A-Z0-9_]{1,200})="
)
_KEY_VALUE, _OTHER_VALUE = re.compile(_UP_TO_NEXT_FLAG), re.compile(rf"(?!=)(?:{_VALUE})")
_WORD = re.compile(r"[A-Za-z0-9_]{6,}")
_LONG_WORD_CHARS = 8


def is_secret_name(name: str) -> bool:
    return is_sensitive(name) or bool(_SECRET_NAME.search(name))


def without_evident_secrets(text: str) -> str:
    for pattern in _PATTERNS:
        text = pattern.sub(rf"\1{MASK}", text)
    return _without_named_secrets(text)


def _without_named_secrets(text: str) -> str:
    kept: list[str] = []
    start = 0
    for name in _NAME.finditer(text):
        if name.start() >= start and is_secret_name("".join(name.groups(""))):
            value = (_KEY_VALUE if name["key"] else _OTHER_VALUE).match(text, name.end())
            if value and value[0]:
                kept += text[start : name.end()], MASK
                start = value.end()
    return "".join([*kept, text[start:]])


class Secrets:
    def __init__(self, salt: bytes, words: Iterable[int] = ()) -> None:
        self._salt, self.words = salt, set(words)
        self._lengths = {word >> 32 for word in self.words}

    def _hash(self, word: str) -> int:
        return len(word) << 32 | int.from_bytes(blake2b(word.encode(), digest_size=4, key=self._salt).digest())

    def learn(self, name: str, value: str) -> None:
        """Remembers the value if its name says that it is a secret. A path only says where one is."""
        if value.startswith(("/", "~")) or not is_secret_name(name[:200]):
            return
        for word in _WORD.findall(value[:16_000]):
            if (len(word) >= _LONG_WORD_CHARS or word == value) and len(self.words) < SECRET_WORDS_MAX:
                self.words.add(self._hash(word))
                self._lengths.add(len(word))

    def _mask_word(self, match: re.Match[str]) -> str:
        return MASK if len(word := match[0]) in self._lengths and self._hash(word) in self.words else word

    def redact(self, text: str) -> str:
        text = without_evident_secrets(text)
        return _WORD.sub(self._mask_word, text) if self.words else text

    def redact_option(self, option: str) -> str:
        """Here it is known where a value ends, whatever it contains."""
        if match := _PAIR_OPTION.fullmatch(option):
            return match[1] + MASK
        flag, _, value = option.partition("=")
        if flag == "--build_metadata":
            name, equals, value = value.partition("=")
            return f"{flag}={name}{equals}{self.redact_value(name, value)}"
        return f"{flag}={MASK}" if value and is_secret_name(flag) else self.redact(option)

    def redact_value(self, name: str, value: str) -> str:
        return MASK if value and is_secret_name(name) else self.redact(value)
