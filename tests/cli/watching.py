"""Watching the program's processes from outside."""

import json
import subprocess


def logged(process, event):
    """Read the log, in which every line must be JSON, up to this event."""
    for line in process.stderr:
        if (entry := json.loads(line))["event"] == event:
            return entry
    raise AssertionError(f"The process ended without logging {event}.")


def announced_by_dev(process):
    """The URI and the dashboard's URL."""
    lines = [process.stdout.readline() for _ in range(3)]
    assert lines[-1], process.stderr.read()
    return [line.split()[1] for line in lines[1:]]


def processes_naming(path):
    listing = subprocess.check_output(["ps", "-A", "-ww", "-o", "args="], text=True)
    return [line for line in listing.splitlines() if str(path) in line]
