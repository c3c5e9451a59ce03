"""Reads `--config`: a TOML file whose keys are the flags' names."""

import codecs
import sys
from pathlib import Path
from typing import Any

from ddp_bench.base.errors import UserError
from ddp_bench.base.records.parsing import parse_path

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib


def read_config(path: str | Path) -> dict[str, Any]:
    """The file's values, unchecked, with each key spelled like a keyword argument."""
    try:
        raw = Path(parse_path(path, "--config")).read_bytes()
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check --config.") from error
    is_utf16 = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = raw.decode("utf-16" if is_utf16 else "utf-8-sig")
        table = tomllib.loads(text.replace("\r\n", "\n").replace("\r", "\n"))
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text: save it as UTF-8.") from error
    except (ValueError, RecursionError) as error:
        raise UserError(
            f"{path} is not valid TOML: {error}. "
            'Write lines such as num_workers = [0, 2], step_time = "25ms" or pin_memory = true.'
        ) from error
    values: dict[str, Any] = {}
    for key, value in table.items():
        name = key.strip().lstrip("-").replace("-", "_").lower()
        if name in values:
            raise UserError(f"{path} sets {name!r} twice, in two spellings: keep one.")
        if isinstance(value, dict) and name != "env":
            raise UserError(f"{path} has a table {key!r}: write every key at the top level.")
        values[name] = value
    return values
