"""The lines to change."""

import subprocess
from pathlib import Path

import pytest

from lightning_gpu_tools.tune.edits import edits_for
from lightning_gpu_tools.tune.messages import Script, Site


def script_of(source, encoding="utf-8", ranks=1, keys=()):
    Path("train.py").write_bytes(source.encode(encoding))

    def site(callee):
        lines = (number for number, each in enumerate(source.splitlines(), 1) if f"{callee}(" in each)
        return Site(str(Path("train.py").absolute()), next(lines, 1), callee)

    sites = {"fit": site("fit"), "trainer": site("Trainer"), "optimizer": site("Adam")}
    return Script(
        "", True, ranks, {}, {}, None, (site("DataLoader"),), sites, keys, compile_statements=("{}.net.compile()",)
    )


def patched(source, changes):
    edits = edits_for(changes, script_of(source))
    assert edits.by_hand == []
    subprocess.run(["git", "apply", "-p0", "--unidiff-zero"], input=edits.diff, text=True, check=True)
    return Path("train.py").read_text()


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (
            "DataLoader(data, sampler=(  # (so)\n    a or b\n))",
            "DataLoader(data, sampler=(  # (so)\n    a or b\n), num_workers=4)",
        ),
        ("DataLoader(data)", "DataLoader(data, num_workers=4)"),
        ("DataLoader(données, num_workers=args.n)  # é", "DataLoader(données, num_workers=4)  # é"),
        (
            "DataLoader(\n    data,\n    shuffle=(a or b),  # why\n)",
            "DataLoader(\n    data,\n    shuffle=(a or b), num_workers=4,  # why\n)",
        ),
    ],
)
def test_an_argument_is_added_or_replaced(before, after):
    assert patched(f"{before}\n", {"num_workers": 4}) == f"{after}\n"


def test_several_edits_of_one_line():
    source = "import lightning as L\nif main:\n    L.Trainer().fit(model, DataLoader(data))\n"
    changes = {"num_workers": 2, "precision": "bf16-mixed", "torch.compile": True, "channels_last": True, "threads": 1}
    assert patched(source, changes) == (
        "import lightning as L\nimport torch\nif main:\n    model.to(memory_format=torch.channels_last)\n"
        "    model.net.compile()\n    torch.set_num_threads(1)\n"
        '    L.Trainer(precision="bf16-mixed").fit(model, DataLoader(data, num_workers=2))\n'
    )


@pytest.mark.parametrize(("start", "encoding"), [("", "utf-8-sig"), ("# coding: latin-1\r\n", "latin-1")])
def test_a_file_as_windows_saves_it(start, encoding):
    script = script_of(f'{start}x = "é"; DataLoader(data)\r\n', encoding)
    assert '+x = "é"; DataLoader(data, num_workers=4)\n' in edits_for({"num_workers": 4}, script).diff


@pytest.mark.parametrize(
    "source",
    [
        "DataLoader(each for each in data)",
        "DataLoader(data, **options)",
        "library.train()",
        "DataLoader(a), DataLoader(b)",
    ],
)
def test_a_call_that_cannot_be_edited_safely_gets_a_sentence(source):
    edits = edits_for({"num_workers": 4}, script_of(source))
    assert (edits.diff, edits.by_hand) == ("", ["Pass num_workers=4 to the DataLoader that train.py:1 makes."])


def test_what_a_config_has_goes_there():
    keys = ("trainer.precision", "data.init_args.num_workers", "optimizer.class_path")
    changes = {"num_workers": 4, "pin_memory": True, "precision": "bf16-mixed", "fused": True, "threads": 2}
    edits = edits_for(changes, script_of("DataLoader(data)\n", ranks=2, keys=keys))
    assert edits.config == {
        "data": {"init_args": {"num_workers": 4}},
        "trainer": {"precision": "bf16-mixed"},
        "optimizer": {"init_args": {"fused": True}},
    }
    assert edits.diff.endswith("+DataLoader(data, pin_memory=True)\n")
    assert edits.by_hand == ["Set OMP_NUM_THREADS=2 in the environment."]


def test_a_model_without_a_name_is_changed_in_its_own_class():
    edits = edits_for({"torch.compile": True}, script_of("trainer.fit(Net())\n"))
    assert (edits.diff, edits.by_hand) == ("", ["End the module's __init__ with: self.net.compile()"])
