"""The `tilec` command, which a wheel keeps inside the package."""

import os
import signal
import sys
from pathlib import Path

from tilec import _core


def main() -> None:
    command = Path(_core.__file__).parent / "bin" / "tilec"
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execv(command, ["tilec", *sys.argv[1:]])
    except OSError as error:
        sys.exit(f"tilec: cannot start {command}: {error.strerror}")


if __name__ == "__main__":
    main()
