import subprocess
import sys

import psutil
import pytest

from tests.e2e.running import finish, is_gone, start, until

# As torchrun does, it gives its rank a session. The rank and the launcher each leave an orphan.
LAUNCHER = """
import os, signal, time
def orphan():
    if not os.fork():
        if not os.fork():
            os.write(1, b"%d\\n" % os.getpid())
            os.kill(os.getpid(), signal.SIGSTOP)
        os._exit(0)
    os.wait()
if not os.fork():
    os.setsid()
orphan()
os.write(1, b"%d\\n" % os.getpid())
time.sleep(60)
"""


def test_a_program_that_times_out_is_ended_with_all_that_it_started(monkeypatch):
    launcher = start(sys.executable, "-c", LAUNCHER)
    tree = [psutil.Process(int(launcher.stdout.readline())) for _ in range(4)]
    communicate = launcher.communicate
    monkeypatch.setattr(launcher, "communicate", lambda timeout: communicate(timeout=0.01))
    with pytest.raises(subprocess.TimeoutExpired):
        finish(launcher)
    until(lambda: all(map(is_gone, tree)), seconds=20)
