"""The retry loop, on nodes that fail in a fixed order."""

from concurrent.futures import Future
from types import SimpleNamespace

import pytest

from jaxvessel.archive.execute import driver
from jaxvessel.archive.execute.backends import Backend
from jaxvessel.archive.execute.schedule import Schedule
from jaxvessel.archive.execute.slots import Slot
from jaxvessel.errors import UsageError


class Failing:
    def __init__(self, slot):
        self.node = slot.node

    def __call__(self, method, *arguments):
        answer = Future()
        if self.node == "gone":
            answer.set_exception(RuntimeError("the node vanished"))
        else:
            answer.set_result((0, UsageError("no such model")))
        return answer

    def kill(self):
        pass


class Nodes(Backend):
    def connect(self, slot):
        return Failing(slot)


@pytest.mark.parametrize(
    ("nodes", "cause"), [(["here", "gone"], "no such model"), (["gone"], "the node vanished")]
)
def test_a_workers_own_error_is_not_hidden_by_deaths_on_a_lost_node(nodes, cause, monkeypatch):
    monkeypatch.setattr(driver, "_CHECK_EVERY_S", 0)
    backend = Nodes([Slot(node, 1) for node in nodes])
    schedule = Schedule(SimpleNamespace(name=name) for name in "ab")
    loop = driver.Driver(backend, None, schedule, lambda job, retried: job)
    with pytest.raises(UsageError, match=cause):
        for _ in range(50):
            loop.step()
