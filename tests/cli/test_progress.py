import itertools

from rich import console

from dflash_forge.cli.progress import shown_progress


def test_a_log_gets_each_stage_once_with_an_estimate_that_spans_stages(capsys, monkeypatch):
    seconds = itertools.count()
    monkeypatch.setattr(console, "monotonic", lambda: next(seconds))
    with shown_progress(log=True) as progress:
        for done in range(10):
            progress("First [bold]", done, 100)
        progress("Second", 10, 100)
        progress("Another job\x1b", 0, 5)
    first, second, third = capsys.readouterr().err.splitlines()
    assert first == "First [bold]..."
    assert second.startswith("Second... about ")
    assert third == r"Another job\x1b..."


def test_quick_work_says_nothing_outside_a_terminal(capsys):
    with shown_progress() as progress:
        progress("Scanning", 1, 2)
    assert capsys.readouterr().err == ""
