"""The runner behind `make test-gpu` calls nothing passed that is not."""

import pytest

from tests.on_gpu import Stage, run


@pytest.mark.parametrize(
    ("code", "end"),
    [("print('target: met')", "passed"), ("print('target: MISSED')", "missed a target"), ("1 / 0", "failed")],
)
def test_how_a_stage_ends(code, end):
    assert run(Stage("", 60, ["-c", code]))[0] == end


def test_a_stage_that_hangs_gets_to_say_what_it_knows():
    code = """
import signal, sys, time
signal.signal(signal.SIGINT, lambda *_: sys.exit("2 failed"))
time.sleep(60)
"""
    assert run(Stage("", 2, ["-c", code])) == ("ran out of time", "2 failed\n")
