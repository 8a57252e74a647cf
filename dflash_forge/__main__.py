"""Where the `dflash-forge` process starts."""

import gc


def start() -> None:
    # Collections during imports and at exit free nothing, and take a seventh of a header command.
    gc.set_threshold(100_000)
    from dflash_forge.cli.app import main

    try:
        main()
    finally:
        gc.freeze()


if __name__ == "__main__":
    start()
