"""The command line, run in this process."""

import io
import json
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import astuple, dataclass
from functools import cache

import jsonschema
import pytest

from benchmarks.following import Follower
from dflash_forge import ForgeError
from dflash_forge.cli.app import main
from dflash_forge.core.files import data_folder


@dataclass
class Outcome:
    status: int
    stdout: str
    stderr: str

    @property
    def json(self):
        return json.loads(self.stdout)

    @property
    def codes(self):
        return [finding["code"] for finding in self.json["findings"]]

    @property
    def text(self):
        """Both streams with line wrapping undone."""
        return " ".join((self.stdout + self.stderr).split())


def forge(*arguments):
    stdout, stderr, status = io.StringIO(), io.StringIO(), 0
    with redirect_stdout(stdout), redirect_stderr(stderr):
        try:
            main([str(argument) for argument in arguments])
        except SystemExit as stop:
            status = stop.code or 0
    return Outcome(status, stdout.getvalue(), stderr.getvalue())


def follower(**known):
    """A user who runs only printed commands. `known` fills in words such as DRAFTER."""
    return Follower(lambda words: astuple(forge(*words)), known)


@cache
def _validator(name):
    schema = json.loads((data_folder("schemas") / f"{name}.schema.json").read_text())
    jsonschema.Draft202012Validator.check_schema(schema)
    return jsonschema.Draft202012Validator(schema)


def assert_fits_schema(report, name):
    _validator(name).validate(report)


def refusal(*arguments):
    """The one finding with which a command refuses its input."""
    outcome = forge(*arguments, "--json")
    assert outcome.status == 2, outcome.stdout
    assert_fits_schema(outcome.json, "failure")
    (finding,) = outcome.json["findings"]
    return finding


@contextmanager
def refused(code):
    """The block must raise a ForgeError with this code."""
    with pytest.raises(ForgeError) as raised:
        yield
    assert raised.value.finding.code == code
