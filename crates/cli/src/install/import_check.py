"""Imports hetu from the directory `sys.argv[1]`, and prints two lines.

The first names the interpreter. The second is the cause of a failure, or is empty.
"""

import os
import signal
import sys
import traceback

TIMEOUT_SECONDS = 60


def describe_failure(error: BaseException, directory: str) -> str:
    cause = " ".join(f"{type(error).__name__}: {error}".split())
    frames = traceback.extract_tb(error.__traceback__)
    for frame in [frame for frame in frames if frame.filename.startswith(directory)][-1:]:
        cause = f"python/{os.path.relpath(frame.filename, directory)}:{frame.lineno}: {cause}"
    if isinstance(error, ImportError) and error.name == "collections":
        cause += "; this tree needs Python 3.9 or older"
    return cause


def main() -> None:
    signal.alarm(TIMEOUT_SECONDS)
    directory = os.path.abspath(sys.argv[1])
    sys.path = [directory, *filter(None, sys.path)]
    # The tree's own output must not mix with the report.
    report = os.dup(1)
    os.dup2(2, 1)
    os.write(report, os.fsencode(f"Python {sys.version.split()[0]} ({sys.executable})\n"))
    try:
        __import__("hetu")
        cause = ""
    except BaseException as error:
        cause = describe_failure(error, directory)
    os.write(report, os.fsencode(cause + "\n"))
    os._exit(0)


main()
