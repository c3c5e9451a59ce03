"""Masks the secrets in a command line, before it is stored or shown."""

import re
from collections.abc import Sequence

_MASK = "***"
_NAME = r"[\w.+-]*(?:token|key|password|passwd|secret)"  # so not --tokenizer or --max-tokens
_VALUE = r"""(?:"[^"]*"|'[^']*'|\S+)"""
_FLAG = re.compile(rf"-{_NAME}", re.IGNORECASE)
_SCRIPT_FLAG = re.compile("-[a-z]*c")  # the next word is a whole line
_WHOLE_WORD = re.compile(rf"((?:[\w-]+=)?{_NAME}=).*", re.IGNORECASE | re.DOTALL)
_WITHIN = re.compile(rf"((?<![\w.+-])(?:{_NAME}=|-{_NAME}\s+)){_VALUE}", re.IGNORECASE)
_IN_URL = re.compile(r"(://[^/:@\s]*:)[^/@\s]+(?=@)")


def masked(words: Sequence[str]) -> list[str]:
    """It covers `--token X`, `--api_key=X`, `HF_TOKEN=X`, the same inside `bash -c "..."`, and a
    password in a URL."""
    found = []
    for before, word in zip(["", *words], words, strict=False):
        if _FLAG.fullmatch(before) and not word.startswith("--"):
            found.append(_MASK)
        elif not _SCRIPT_FLAG.fullmatch(before) and (whole := _WHOLE_WORD.fullmatch(word)):
            found.append(whole[1] + _MASK)
        else:
            found.append(_IN_URL.sub(rf"\1{_MASK}", _WITHIN.sub(rf"\1{_MASK}", word)))
    return found
