"""Runs at the start of every Python process under a command that ddp-bench launched.

It waits for `import torch`, and then calls our entry point. Until then it uses the standard
library only, since this Python may not be the one that has ddp_bench.
"""

# mypy: ignore-errors
# It has no annotations, so that any Python on the user's PATH can run it.
import os
import sys


class _AfterTorchImport:
    """An import finder that calls the entry point once torch has been imported.

    It finds nothing and wraps no loader, so it works wherever other libraries put their own import
    hooks. It only notices that torch is importing one of its own modules. Python marks a module's
    spec as `_initializing` while the module runs, and we wait for that mark to be taken off.
    """

    waiting = False

    def find_spec(self, name, path=None, target=None):
        if not self.waiting and name.startswith("torch."):
            spec = getattr(sys.modules.get("torch"), "__spec__", None)
            if getattr(spec, "_initializing", False):
                self.waiting = True
                self._wait_for(spec)

    def _wait_for(self, spec):
        finder = self
        stock_class = type(spec)

        class WatchedSpec(stock_class):
            """A module spec that notices when the import of its module has ended."""

            def __setattr__(self, name, value):
                stock_class.__setattr__(self, name, value)
                if name == "_initializing" and not value:
                    self.__class__ = stock_class
                    finder.waiting = False
                    if "torch" in sys.modules:  # or else its import has failed
                        sys.meta_path[:] = [each for each in sys.meta_path if each is not finder]
                        _call_entry_point()

        spec.__class__ = WatchedSpec


def _call_entry_point():
    """Starts ddp_bench in this process, and leaves a file that says whether that worked."""
    folder = os.environ.get("DDP_BENCH_FOLDER", "")
    if not os.path.isdir(folder):  # the command has ended, or this is another node
        return
    try:
        from ddp_bench.commands.api.injected import start

        start(os.environ["DDP_BENCH_MODE"])
        note = ""
    except Exception as error:
        note = f"{sys.executable} could not load ddp_bench ({type(error).__name__}: {error})"
    try:
        with open(os.path.join(folder, f"{os.getpid()}.torch"), "w") as file:
            file.write(note)
    except OSError:
        pass


def _run_shadowed_sitecustomize():
    """Imports the sitecustomize that Python would have found without this folder."""
    here = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != here]
    this = sys.modules.pop("sitecustomize")
    try:
        import sitecustomize  # noqa: F401
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", this)


sys.meta_path.insert(0, _AfterTorchImport())
_run_shadowed_sitecustomize()

_START_SCRIPT = os.path.join(os.environ.get("DDP_BENCH_FOLDER", os.devnull), "at_start.py")
if os.path.isfile(_START_SCRIPT):  # `compare` points the imports at one version of the project
    import runpy

    runpy.run_path(_START_SCRIPT)
