"""Runs every kernel in tests/cases on every target. A case lists its runs in comments:

#> ARGUMENTS     what follows `tilec run FILE`
#= NAME VALUES   that output, exactly (so -0.0 is not 0.0)
#~ NAME VALUES   that output, within 1e-5 relative
#! LINE          instead, exit status 1 and an error that names that line of the file
"""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest


def all_runs():
    for path in sorted((Path(__file__).parent / "cases").glob("*.tile")):
        runs = re.split(r"^#> ?", path.read_text(encoding="utf-8"), flags=re.MULTILINE)[1:]
        assert runs, f"{path} has no run"
        for number, run in enumerate(runs):
            arguments = shlex.split(run.partition("\n")[0])
            expectations = re.findall(r"^#([=~!]) (.*)$", run, flags=re.MULTILINE)
            yield pytest.param(path, arguments, expectations, id=f"{path.stem}-{number}")


def flatten(values):
    return [x for item in values for x in flatten(item)] if isinstance(values, list) else [values]


def check_output(output, written, exact):
    expected = flatten(json.loads(written.replace("nan", "NaN").replace("inf", "Infinity")))
    if "f" not in output["dtype"]:
        assert output["data"] == expected
        return
    dtype = np.float64 if output["dtype"] == "f64" else np.float32
    actual = np.array([float(x) for x in output["data"]], dtype)
    assert len(actual) == len(expected)
    if exact:  # a float's text tells -0.0 from 0.0, and no NaN from another
        assert [repr(x) for x in actual] == [repr(x) for x in np.array(expected, dtype)]
    else:
        assert actual.tolist() == pytest.approx(expected, rel=1e-5, abs=1e-7, nan_ok=True)


@pytest.mark.parametrize(("path", "arguments", "expectations"), list(all_runs()))
def test_case(tilec, target, path, arguments, expectations):
    assert expectations, "the run expects nothing"
    lines = [text for mark, text in expectations if mark == "!"]
    done = tilec("run", path, "--json", *arguments, *target, status=1 if lines else 0)
    for mark, text in expectations:
        if mark == "!":
            assert f"{path}:{text}:" in done.stderr
        else:
            name, written = text.split(maxsplit=1)
            check_output(json.loads(done.stdout)["outputs"][name], written, exact=mark == "=")
