import random

import pytest

from jaxvessel.archive import worker_map
from jaxvessel.archive.execute.schedule import Schedule, Workload
from jaxvessel.archive.execute.slots import Node, Slot, plan_workers
from jaxvessel.archive.execute.worker import TRIAL
from jaxvessel.archive.inputs.entry import Entry


def entries(count):
    return [Entry(str(n), "") for n in range(count)]


@pytest.mark.parametrize("seed", range(30))
def test_each_job_is_finished_once_whatever_happens_to_the_workers(seed):
    rng, jobs = random.Random(seed), entries(300)
    schedule, now, finished = Schedule(jobs, samples=jobs[::40]), 0.0, []
    odd = [job.name for job in rng.sample(jobs, 12)]
    faults = dict(zip(odd, ["crash", "timeout", "unconfirmed", "input"] * 3, strict=True))
    loads = [Workload(rng.randint(1, 8), now) for _ in range(3)]
    while schedule.left:
        now += rng.expovariate(10)
        assert now < 10_000
        load = rng.choice(loads)
        some = rng.sample(list(load.held), rng.randint(0, len(load.held)))
        outcomes = [(name, faults.get(load.held[name].name, ""), "cause") for name in some]
        if not load.alone and rng.random() < 0.02:
            outcomes = [(name, "shortage", "cause") for name in some]
        kinds = {fault for _, fault, _ in outcomes}
        died = "crash" in kinds or (not load.alone and rng.random() < 0.03)
        if not died:
            schedule.take(load, outcomes, now)
            schedule.give(load, now) if "timeout" not in kinds else None
        if died or "timeout" in kinds or load.broken:
            schedule.lose(load, died)
            loads[loads.index(load)] = Workload(rng.randint(1, 8), now)
        finished += schedule.collect()
    assert sorted(int(done.job.name) for done in finished) == list(range(300))
    assert {done.job.name for done in finished if done.reason} == set(faults)


def test_a_broken_worker_blames_no_job_while_a_sound_one_does_them_all():
    jobs = entries(50)
    schedule, broken, sound = Schedule(jobs, samples=jobs[::10]), Workload(2, 0), Workload(2, 0)
    trials = 0
    while given := schedule.give(broken, 0):
        trials += given[0][0] is TRIAL
        schedule.take(broken, [(name, "unconfirmed", "no kernel") for name, _ in given], 1)
    assert (broken.broken, broken.trial_error, trials, schedule.collect()) == (
        True,
        "no kernel",
        4,
        [],
    )
    schedule.lose(broken, died=False)
    while given := schedule.give(sound, 0):
        schedule.take(sound, [(name, "", 1) for name, _ in given], 1)
    assert [done.value for done in schedule.collect()] == [1] * 50


def test_a_fast_worker_is_given_more_at_a_time():
    schedule, fast, slow = Schedule(entries(1000)), Workload(2, 0), Workload(2, 0)
    assert len(schedule.give(slow, 0)) == 2
    exchanges = 0
    while given := schedule.give(fast, exchanges / 100):
        exchanges += 1
        schedule.take(fast, [(name, "", 1) for name, _ in given], exchanges / 100)
    assert (len(schedule.collect()), exchanges < 10) == (998, True)


NODES = {
    "head": Node(0),
    "cpu": Node(20),
    "gpu": Node(9, accelerator="GPU", chips=2),
    "tpu": Node(8, accelerator="TPU", chips=4),
}


def test_a_worker_for_each_accelerator_and_every_core_used():
    assert sorted(plan_workers(NODES, [], None, None)) == [
        *[Slot("cpu", cores) for cores in (6, 7, 7)],
        *[Slot("gpu", cores, "GPU") for cores in (4, 5)],
        *[Slot("tpu", 2, "TPU")] * 4,
    ]


def test_workers_take_the_size_that_the_task_asks_for_as_far_as_memory_allows():
    nodes = {"cpu": Node(4), "gpu": Node(16, accelerator="GPU", chips=2), "tight": Node(8, 2**31)}
    slots = plan_workers(nodes, [], None, 2)
    expected = [Slot("cpu", 2)] * 2 + [Slot("gpu", 2, "GPU", 0.25)] * 8 + [Slot("tight", 4)] * 2
    assert sorted(slots) == expected
    assert plan_workers(nodes, slots[1:], None, 2) == slots[:1]


@pytest.mark.parametrize("workers", [None, 1, 5, 8, 100])
def test_a_lost_worker_is_replaced_and_no_more(workers):
    slots = plan_workers(NODES, [], workers, None)
    assert len(slots) == {None: 9, 100: 26}.get(workers, workers)
    assert slots[0].accelerator
    assert plan_workers(NODES, slots, workers, None) == []
    assert plan_workers(NODES, slots[:-1], workers, None) == slots[-1:]


def test_a_map_keeps_order_and_takes_items_as_needed():
    items = iter(range(100))
    with worker_map(workers=2) as map_:
        results = map_(lambda n: n * n, items)
        assert [next(results) for _ in range(4)] == [0, 1, 4, 9]
    assert next(items) < 10
