"""What one iteration of `train.py` asks of a GPU, in any checkout: python -m experiments.operations CHECKOUT FLAGS

It prints the operations dispatched and the blocking transfers, from the first rollout to the iteration's log line.
"""

import importlib
import json
import sys
from typing import Any, NoReturn

from experiments import second_device


class Counted(BaseException):
    """The iteration is over."""


def count(checkout: str, flags: list[str]) -> dict[str, int]:
    sys.path[0] = checkout
    train, grpo = importlib.import_module("train"), importlib.import_module("grpo")
    runs = sys.modules.get("plumbing.runs") or sys.modules["runs"]  # where version 0.2 has it
    rollout, log = grpo.rollout, runs.Run.log

    def stop(*_: object) -> NoReturn:
        raise Counted

    def counted_rollout(*arguments: Any) -> Any:
        if runs.Run.log is log:
            second_device.counts.clear()
            runs.Run.log = stop
        return rollout(*arguments)

    second_device.install()
    second_device.replace_everywhere("rollout", counted_rollout)
    try:
        train.main(flags)
    except Counted:
        return second_device.counts
    raise RuntimeError("train.py ended before its first iteration did")


if __name__ == "__main__":
    print(json.dumps(count(sys.argv[1], sys.argv[2:])))
