import random

import pytest

from jaxvessel.archive.entry import Entry
from jaxvessel.archive.journal import Outcome
from jaxvessel.archive.placement import Slot, free_slots
from jaxvessel.archive.schedule import Schedule
from jaxvessel.archive.spread import worker_map


def entries(count):
    return [Entry(str(n), "") for n in range(count)]


def finished(names):
    return [Outcome(name, "", b"") for name in names]


@pytest.mark.parametrize("seed", range(30))
def test_one_outcome_each_whatever_happens_to_the_workers(seed):
    rng = random.Random(seed)
    schedule, now, recorded = Schedule(entries(300), []), 0.0, []
    deadly = set(map(str, rng.sample(range(300), 3)))
    hands = [schedule.join(rng.randint(1, 8), now) for _ in range(3)]
    for _ in range(100_000):
        if not schedule.left:
            break
        now += rng.expovariate(10) + 10 * (rng.random() < 0.02)
        hand = rng.choice(hands)
        some = rng.sample(sorted(hand.held), rng.randint(0, len(hand.held)))
        if deadly & set(some) or (not hand.alone and rng.random() < 0.03):
            recorded += schedule.lose(hand)
            hands[hands.index(hand)] = schedule.join(rng.randint(1, 8), now)
        else:
            recorded += schedule.take(hand, finished(some), now)
            schedule.give(hand, now)
    assert sorted(int(outcome.name) for outcome in recorded) == list(range(300))
    assert {outcome.name for outcome in recorded if outcome.reason} == deadly


def test_work_goes_to_the_fast_and_a_hung_worker_holds_nobody_up():
    schedule = Schedule(entries(1000), [])
    fast, hung = schedule.join(2, 0), schedule.join(2, 0)
    assert len(schedule.give(hung, 0)) == 2
    exchanges = 0
    while schedule.left > 2:
        given = schedule.give(fast, exchanges / 100)
        exchanges += 1
        schedule.take(fast, finished(entry.name for entry in given), exchanges / 100)
    assert exchanges < 10
    assert schedule.give(fast, 1) == []
    assert [entry.name for entry in schedule.give(fast, 10)] == ["0", "1"]
    assert len(schedule.take(fast, finished("01"), 10)) == 2
    assert (schedule.take(hung, finished("01"), 11), schedule.left) == ([], 0)


NODES = {
    "head": {},
    "cpu": {"CPU": 20},
    "gpu": {"CPU": 9, "GPU": 2},
    "tpu": {"CPU": 8, "TPU": 4},
}


def test_a_worker_for_each_accelerator_and_every_core_used():
    assert sorted(free_slots(NODES, [], None, True)) == [
        *[Slot("cpu", cores, "") for cores in (6, 7, 7)],
        *[Slot("gpu", cores, "GPU") for cores in (4, 5)],
        *[Slot("tpu", 2, "TPU")] * 4,
    ]
    assert Slot("gpu", 4, "GPU").resources() == {"num_cpus": 4, "num_gpus": 1}
    assert Slot("tpu", 2, "TPU").resources() == {"num_cpus": 2, "resources": {"TPU": 1}}
    assert {slot.accelerator for slot in free_slots(NODES, [], None, False)} == {""}


@pytest.mark.parametrize("workers", [None, 1, 5, 8, 100])
def test_a_lost_worker_is_replaced_and_no_more(workers):
    slots = free_slots(NODES, [], workers, True)
    assert len(slots) == {None: 9, 100: 26}.get(workers, workers)
    assert slots[0].accelerator
    assert free_slots(NODES, slots, workers, True) == []
    assert free_slots(NODES, slots[:-1], workers, True) == slots[-1:]


def test_a_map_keeps_order_and_takes_items_as_needed():
    items = iter(range(100))
    with worker_map(workers=2) as map_:
        results = map_(lambda n: n * n, items)
        assert [next(results) for _ in range(4)] == [0, 1, 4, 9]
    assert next(items) < 10
