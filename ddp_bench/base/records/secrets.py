"""Masks the secrets in a command line or an error message, before it is stored or shown.

A secret is known by where it stands: as a URL's user or query, as an HTTP header's value, or under
a name such as `token` or `password`, at any depth of JSON, a Hydra override or a shell line. An
error may repeat a secret with none of that around it, so those of the command and of the
environment are also masked wherever they come back.
"""

import os
import re
from collections.abc import Sequence

MASK = "***"
_SHORTEST_KNOWN = 8  # a shorter value, such as "true", also occurs where it is no secret

# A name that ends in one of these words. So `hf_token` is one, but not `tokenizer` or `max_tokens`.
_NAME = (
    r"[\w.+-]*(?:token|key|key[_-]?id|passw(?:or)?d|passphrase|secrets?|credentials?|cookies?"
    r"|authorization|signature|headers|connection[_-]?string|(?<![a-z])(?:auth|sig|sas|pat|pass))"
)
# A value is quoted (perhaps with escaped quotes), in brackets two deep at most, or one word.
_QUOTED = r"""\\"(?:(?!\\").)*\\"|"(?:\\.|[^"\\])*"|'[^']*'"""
_BRACKETED = r"[{\[(](?:[^{}\[\]()]|[{\[(][^{}\[\]()]*[}\])])*[}\])]"
_VALUE = rf"{_QUOTED}|{_BRACKETED}|(?:(?:bearer|basic|token) +)?[^\s,}}\]'\"]+"
_START = r"(?<![\w.+-])"  # the start of a name

# In each of these, the group `secret` is what gets masked.
_IN_TEXT = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        r"://(?P<secret>[^/\s:]*:\S*|[^/\s]*)@",  # a URL's user and password
        r"\?(?P<secret>[\w.-]+=[^\s'\"]*)",  # a URL's query
        # A header as curl takes it: quoted, and then unquoted.
        rf"""{_START}(?-i:-H|--header)[ =]*(['"])[\w-]+: *(?P<secret>.*?)\1""",
        rf"{_START}(?-i:-H|--header)[ =]*[\w-]+:(?P<secret>\S+)",
        # A user and password as curl takes them.
        rf"{_START}(?:-u|--(?:proxy-)?user)[ =]*(?P<secret>{_QUOTED}|[^\s:'\"]+:\S*)",
        # `name=value` or `name: value`, and then `--name value`.
        rf"""{_START}{_NAME}(?:\\?['"])? *[=:] *(?P<secret>{_VALUE})""",
        rf"{_START}-{_NAME} +(?!--)(?P<secret>{_VALUE})",
        r"\bbearer +(?P<secret>[\w.~+/=-]+)",
    )
]
# The shell has already split a command line, so there a value runs to the end of its word.
_WHOLE_WORD = re.compile(rf"(?:[\w-]+=)?{_NAME}=(?P<secret>.+)", re.IGNORECASE | re.DOTALL)
_WORD_AFTER = [  # a flag, and the word that follows it
    (re.compile(rf"-{_NAME}", re.IGNORECASE), re.compile(r"(?!--)(?P<secret>.+)", re.DOTALL)),
    (re.compile("-H|--header"), re.compile(r"[\w-]+: *(?P<secret>.+)", re.DOTALL)),
    (re.compile("-u|--user|--proxy-user"), re.compile(r"(?P<secret>[^\s:]+:.*)", re.DOTALL)),
]
_SHELL_FLAG = re.compile("-[a-z]*c")  # the next word is a whole shell line
_SECRET_NAME = re.compile(_NAME, re.IGNORECASE)

_seen_in_command: set[str] = set()


def masked(words: Sequence[str]) -> list[str]:
    """A command line without its secrets. `masked_text` remembers them from now on."""
    found = []
    for before, word in zip(["", *words], words, strict=False):
        patterns = [value for flag, value in _WORD_AFTER if flag.fullmatch(before)]
        if not _SHELL_FLAG.fullmatch(before):
            patterns.append(_WHOLE_WORD)
        whole = next(filter(None, (pattern.fullmatch(word) for pattern in patterns)), None)
        found.append(_mask(whole, _seen_in_command) if whole else _within(word, _seen_in_command))
    return found


def masked_text(text: str) -> str:
    """Text that may quote an error of the user's code, without its secrets."""
    from_environment = (value for name, value in os.environ.items() if _SECRET_NAME.fullmatch(name))
    known = {*_seen_in_command, *from_environment}
    for secret in sorted(known, key=len, reverse=True):
        if len(secret) >= _SHORTEST_KNOWN:
            text = text.replace(secret, MASK)
    return _within(text, set())


def _within(text: str, seen: set[str]) -> str:
    """Masks each secret that the text's structure shows, and adds them to `seen`."""
    for pattern in _IN_TEXT:
        text = pattern.sub(lambda match: _mask(match, seen), text)
    return text


def _mask(match: re.Match[str], seen: set[str]) -> str:
    """The matched text with its secret masked. The secret and its parts are added to `seen`."""
    secret = match["secret"]
    seen.update([secret, *re.split(r"""[\s:&=,'"\\{}]+""", secret)])
    start, end = (position - match.start() for position in match.span("secret"))
    return match[0][:start] + MASK + match[0][end:]
