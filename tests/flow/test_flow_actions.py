"""ND4J's low-level calls, beginning with its four dependency tests."""

import threading
import weakref

import numpy as np
import pytest

from workspaces.flow import FlowController


@pytest.fixture
def flow():
    with FlowController() as flow:
        yield flow


def arrays(count):
    return [np.ones(5) for _ in range(count)]


def act(flow, result, *operands):
    context = flow.prepare_action(result, *operands)
    flow.register_action(context, result, *operands)
    return context.lane


def state(flow, array):
    return flow.has_active_reads(array), flow.active_write(array)


def test_a_new_array_has_no_dependencies(flow):
    assert state(flow, np.ones(5)) == (False, None)


def test_an_operand_has_reads_and_no_write(flow):
    result, operand = arrays(2)
    act(flow, result, operand)
    assert state(flow, operand) == (True, None)


def test_waiting_for_the_operand_retires_the_write_of_the_result_too(flow):
    result, operand = arrays(2)
    lane = act(flow, result, operand)
    assert state(flow, result) == (False, lane)
    flow.wait(operand)
    assert state(flow, result) == state(flow, operand) == (False, None)


@pytest.mark.parametrize("length", [2, 3, 4, 9])
def test_an_action_lasts_until_the_sweep_after_queue_length_and_one(length):
    result, operand = arrays(2)
    with FlowController(queue_length=length) as flow:
        flow.cut_tail()
        lane = act(flow, result, operand)
        for _ in range(2 + length):
            assert (state(flow, operand), state(flow, result)) == ((True, None), (False, lane))
            flow.sweep_tail()
        assert state(flow, result) == state(flow, operand) == (False, None)


def test_a_sweep_takes_one_action_from_a_full_lane_even_if_it_is_retired(flow):
    result, *operands = arrays(6)
    assert len({act(flow, result, each) for each in operands}) == 1
    flow.wait(operands[0])
    for retired in (1, 2, 3, 3):
        flow.sweep_tail()
        assert sum(not flow.has_active_reads(each) for each in operands) == retired


def test_independent_actions_spread_over_the_lanes(flow):
    assert {act(flow, each) for each in arrays(4)} == {0, 1, 2, 3}


def test_an_action_follows_the_write_of_its_operand(flow):
    a, b, c = arrays(3)
    act(flow, c)
    lane = act(flow, a)
    assert act(flow, b, None, a[1:]) == lane == flow.active_write(a)


def test_writes_on_other_lanes_are_retired_for_any_number_of_operands(flow):
    result, *operands = arrays(4)
    lanes = [act(flow, each) for each in operands]
    assert act(flow, result, None, *operands) == lanes[-1]
    assert [flow.active_write(each) for each in operands] == [None, None, lanes[-1]]


def test_a_result_that_is_being_written_keeps_its_lane(flow):
    result, operand = arrays(2)
    lane = act(flow, result)
    assert act(flow, operand) != lane
    assert act(flow, result, operand) == lane
    assert flow.active_write(operand) is None


def test_reads_of_the_result_are_retired_and_then_the_first_lane_wins(flow):
    result, other, first, second = arrays(4)
    act(flow, other, result)
    lane, _ = act(flow, first), act(flow, second)
    assert flow.prepare_action(result, first, second).lane == lane
    assert [state(flow, each) for each in (result, first, second)] == [(False, None)] * 3


def test_only_views_that_overlap_share_dependencies(flow):
    a = np.ones((4, 4))
    lane = act(flow, a[:, 1])
    assert [flow.active_write(each) for each in (a, a[2], a[:, 2])] == [lane, lane, None]


def test_actions_that_nobody_sweeps_do_not_pile_up(flow):
    watches = []
    for _ in range(1000):
        result = np.ones(5)
        act(flow, result)
        watches.append(weakref.ref(result))
    assert sum(watch() is not None for watch in watches) == 8 * 3 * 4
    flow.cut_tail()
    assert sum(watch() is not None for watch in watches) == 1


def test_submitted_operations_are_active_until_they_finish(flow):
    (a, b), gate = arrays(2), threading.Event()
    flow.submit(gate.wait, 30, reads=[a], writes=[b])
    last = flow.submit(a.fill, 7, writes=[a])
    flow.sweep_tail()
    assert flow.has_active_reads(a)
    assert {flow.active_write(a), flow.active_write(b)} <= set(range(4))
    threading.Timer(0.02, gate.set).start()
    flow.wait(a)
    assert last.done()
    assert state(flow, a) == state(flow, b) == (False, None)


def test_a_context_belongs_to_its_controller(flow):
    a = np.ones(1)
    with FlowController() as other, pytest.raises(TypeError, match="prepare_action"):
        flow.register_action(other.prepare_action(a), a)
