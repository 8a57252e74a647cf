"""Where the `dflash-forge` process starts."""

import gc
import os
import sys


def start() -> None:
    # Collections during imports and at exit free nothing, and take a seventh of a header command.
    gc.set_threshold(100_000)
    try:
        _run()
    except KeyboardInterrupt:  # outside a command: during imports, or while printing
        from dflash_forge.cli.app import INTERRUPTED, print_failure

        print_failure(INTERRUPTED, as_json="--json" in sys.argv)
        sys.exit(130)
    except OSError as failure:  # a command reports its own, so this one is from printing
        # Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(failure, BrokenPipeError):  # the reader, such as `head`, has left
            sys.exit(1)
        _report_unwritable(failure)
        sys.exit(2)
    finally:
        gc.freeze()


def _run() -> None:
    from dflash_forge.cli.app import main

    try:
        main()
    finally:
        sys.stdout.flush()


def _report_unwritable(failure: OSError) -> None:
    from contextlib import suppress

    from dflash_forge.cli.app import print_failure
    from dflash_forge.core.findings import error

    message = f"The report could not be written to standard output: {failure.strerror}."
    fix = "Free some space, or redirect it elsewhere. Files that the command wrote are whole."
    with suppress(OSError):  # stderr may be on the same disk
        print_failure(error("output-unwritable", message, fix), as_json=False)


if __name__ == "__main__":
    start()
