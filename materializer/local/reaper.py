"""A program that ends the servers of an owner that died without stopping them.

No handler in the owner can do this for SIGKILL, and one for SIGTERM would take the signal from the
application. So this program leads the servers' process group and watches two pipes: its standard input,
which ends when the owner is gone, and a pipe that every server holds open, which ends when they all are.

Arguments: the file descriptor of the second pipe, then the directories to remove.
"""

import os
import select
import shutil
import signal
import sys

GRACE_SECONDS = 20


def reap(servers_pipe: int, directories: list[str]) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    sys.stdin.buffer.read()
    os.killpg(os.getpid(), signal.SIGTERM)
    os.killpg(os.getpid(), signal.SIGCONT)
    select.select([servers_pipe], [], [], GRACE_SECONDS)
    for directory in directories:
        shutil.rmtree(directory, ignore_errors=True)
    os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    reap(int(sys.argv[1]), sys.argv[2:])
