"""The example of docs/extending.md, through the package's names: the installed wheel's, or else this checkout's."""

import importlib.util
import re
import runpy
import sys
import types
from pathlib import Path

import torch

ROOT = Path(__file__).parents[1]


def test_the_example_trains_a_model_of_ones_own_by_either_method(monkeypatch, capsys):
    if importlib.util.find_spec("grpo"):  # the checkout's flat names
        package = types.ModuleType("flowtts_grpo")
        vars(package).update(runpy.run_path(str(ROOT / ".ci/package_init.py")))
        monkeypatch.setitem(sys.modules, "flowtts_grpo", package)
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/extending.md").read_text("utf-8"), re.DOTALL)
    (example,) = [block for block in blocks if "fine_tune" in block]
    torch.manual_seed(0)
    exec(example, {})
    results = re.findall(r"(\w+): ([\d.]+) -> ([\d.]+)", capsys.readouterr().out)
    assert [name for name, _, _ in results] == ["SDE", "GaussianHead"]
    assert all(float(after) < 0.8 * float(before) for _, before, after in results), results
