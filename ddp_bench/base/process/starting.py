"""What starting a process by `spawn` or `forkserver` does to the script that starts it."""

import ast
import multiprocessing
import sys
import traceback
from pathlib import Path
from typing import Any


def start(process: Any) -> None:
    """Starts it, and leaves the script free to call `set_start_method` later."""
    chosen = multiprocessing.get_start_method(allow_none=True)
    try:
        process.start()
    finally:
        multiprocessing.set_start_method(chosen, force=True)


def script_survives_import() -> bool:
    """Whether a new process can import the main module without running the calling code again."""
    main = sys.modules["__main__"]
    name, path = getattr(main.__spec__, "name", ""), getattr(main, "__file__", None)
    if main.__name__ == "__mp_main__" or not path or name.endswith("__main__"):
        return True  # it has been imported that way already, or is not imported at all
    stack = traceback.walk_stack(sys._getframe())
    lines = [line for frame, line in stack if frame.f_globals is vars(main)]
    if not (lines and Path(path).is_file()):
        return False
    return any(
        isinstance(node, ast.If)
        and ast.unparse(node.test) in ("__name__ == '__main__'", "'__main__' == __name__")
        and node.lineno <= lines[-1] <= (node.body[-1].end_lineno or 0)
        for node in ast.parse(Path(path).read_bytes()).body
    )
