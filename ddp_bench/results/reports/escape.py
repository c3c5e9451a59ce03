"""Users' text (names, paths, error messages) stays text wherever it is shown.

HTML is escaped by the template engine, and plots are drawn with `$` math turned off.
"""

import re

# Control codes, direction overrides, line separators, and what no encoding or XML can hold.
_UNPRINTABLE = re.compile(
    "[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
# An underscore inside a word is not emphasis, so num_workers stays readable in the source.
_MARKUP = re.compile(r"[\\`*\[\]<>|#~$&@]|(?<![^\W_])_|_(?![^\W_])|^[-+=]|(?<=\d)[.)](?= )")


def lines(text: str) -> str:
    """Makes text safe for a terminal: drops colour codes, and spells out other control codes."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], _COLOUR.sub("", text))


def line(text: str) -> str:
    """Like `lines`, and joins the text into one line."""
    return lines(re.sub(r"[\t\r\n]+", " ", text))


def markdown(text: str) -> str:
    """Makes one line of text show as it is in Markdown."""
    return _MARKUP.sub(r"\\\g<0>", line(text).strip())


def csv_cell(text: str) -> str:
    """A spreadsheet runs a cell that starts like a formula, unless a quote comes first."""
    text = line(text)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
