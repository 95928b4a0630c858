"""The `hetu-runtime` command, which is a native program inside this package."""

import os
import signal
import sys
from pathlib import Path


def main() -> None:
    # Python ignores this signal, and the ranks that the command starts would inherit that.
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    program = str(Path(__file__).with_name("bin") / "hetu-runtime")
    os.execv(program, [program, *sys.argv[1:]])


if __name__ == "__main__":
    main()
