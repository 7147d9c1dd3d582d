"""`python -m experiments`."""

import signal
import sys

from experiments.cli import run_cli

if __name__ == "__main__":
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # for `--dry_run | head`
    sys.exit(run_cli(sys.argv[1:]))
