# forwarder
# ruff: noqa
# mypy: ignore-errors
__all__ = []


def open_local(source, progress):
    from dflash_forge.drafters.drafter import open_drafter
    drafter = open_drafter(source, read_config=False)
    if drafter.checkpoint and drafter.checkpoint.files and not drafter.anatomy:
        return drafter.checkpoint
    return drafter.downloaded(progress).checkpoint


def versions():
    import platform
    from importlib import import_module
    from dflash_forge import __version__
    libraries = {name: str(import_module(name).__version__) for name in ("torch", "transformers")}
    return {"dflash-forge": __version__, "python": platform.python_version(), **libraries}
