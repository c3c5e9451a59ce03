"""Starting Python programs by fork, which saves each process its 3 to 6 s of imports.

They are still real processes, with their own environment, descriptors and exit status, and the
Python programs that they start are forked too. They see the test's monkeypatches. Use a fresh
interpreter where a test is about imports or memory.
"""

import gc
import importlib
import logging
import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
import traceback

import torch

from ddp_bench.base import _compat

PRELOADED = (
    "torch._dynamo",  # by the first DDP wrap
    "torch.distributed.run",
    "ddp_bench.commands.api.sweep",
    "ddp_bench.trials.ranks.process_group",
    "ddp_bench.results.reports.html",
)
EXECUTE = subprocess.Popen._execute_child


class ForkingPopen(subprocess.Popen):
    def _execute_child(self, args, *options):
        _, _, _, pass_fds, cwd, env, _, _, _, *pipes = options[:15]
        # After CUDA has started, neither it nor autograd works in a fork.
        if args[0] != sys.executable or args[1] == "-I" or torch.cuda.is_available():
            return EXECUTE(self, args, *options)
        for name in PRELOADED:
            importlib.import_module(name)
        self.pid = os.fork()
        if not self.pid:
            status = 1
            try:
                _start_afresh(cwd, dict(env or os.environ), pass_fds, pipes)
                if options[20]:  # start_new_session
                    os.setsid()
                status = _run([each for each in args[1:] if each != "-u"])
            except BaseException:
                traceback.print_exc()
            finally:
                sys.stdout.flush()
                os._exit(status)
        self._child_created = True
        return self._close_pipe_fds(*pipes)


def _start_afresh(cwd, env, pass_fds, pipes):
    gc.freeze()
    for standard, descriptor in enumerate((pipes[0], pipes[3], pipes[5])):
        if descriptor != -1:
            os.dup2(descriptor, standard)
    nothing = os.open(os.devnull, os.O_RDWR)
    for descriptor in set(map(int, os.listdir("/proc/self/fd"))) - {0, 1, 2, nothing, *pass_fds}:
        os.dup2(nothing, descriptor)  # not closed: inherited objects still hold the numbers
    sys.stdout, sys.stderr = (open(fd, "w", buffering=1, closefd=False) for fd in (1, 2))  # noqa: SIM115
    logging.root.handlers.clear()
    os.chdir(cwd or ".")
    os.environ.clear()
    os.environ.update(env)
    for number in (signal.SIGTERM, signal.SIGCHLD, signal.SIGHUP, signal.SIGQUIT, signal.SIGALRM):
        signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    _compat.forget_parent()
    multiprocessing.set_start_method(None, force=True)
    torch.set_num_threads(1)  # OpenMP's pool does not survive a fork
    subprocess.Popen._execute_child = ForkingPopen._execute_child
    sys.meta_path[:] = [each for each in sys.meta_path if "pytest" not in type(each).__module__]


def _run(arguments):
    sys.argv = arguments[1:] if arguments[0] in ("-c", "-m") else arguments
    try:
        if arguments[0] == "-c":
            exec(arguments[1], {})
        elif arguments[0] == "-m":
            runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(arguments[0], run_name="__main__")
    except SystemExit as ended:
        return ended.code or 0
    return 0
