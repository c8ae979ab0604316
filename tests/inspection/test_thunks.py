"""The runtime's plan as XLA writes it, and what the replay makes of it."""

import dataclasses

import jax
import jax.numpy as jnp
import pytest

import jshard
from jshard.hardware import costs
from jshard.inspection.compiled.hlo import Module
from jshard.inspection.compiled.thunks import Dispatch, read_plan
from jshard.inspection.replay import Replay
from tests.inspection.gpus import array, h100s, report
from tests.inspection.test_replay import GPU, MATMUL, computation

SEQUENCE = """\
001: kAsyncStart    [source | next=003 (1) ] stream=communication_stream[1], async_id=1
    002: kAllGather [source | sink] kAllGather
003: kAsyncDone     [source | sink] async_id=1
000: kCommandBuffer [prev=001 (1) | next=008 (1) ]
    004: kCustomKernel [source | sink] loop_fusion grid: [1, 1, 1]
    005: kConditional  [source | sink]
    false_branch:
        006: kCopy [source | sink] kCopy
007: kWhile         [prev=000 (1) | sink]
condition:
    008: kCustomKernel [source | sink] loop_compare_fusion grid: [1, 1, 1]
  body:
    009: kDynamicSliceFusion [source | sink] params=1, results=1
        010: kCopy [source | sink] kCopy
"""
NAMES = "start inner done fusion branch copy loop test slice hero".split()  # noqa: SIM905
METADATA = "".join(
    f'thunk_info {{\n  profile_annotation: "{name}"\n  thunk_id: {i}\n}}\n'
    for i, name in enumerate(NAMES, start=1)
)


def test_each_instruction_has_its_stream_and_its_launches():
    assert read_plan(SEQUENCE, METADATA) == {
        "start": Dispatch("communication_stream[1]", kernels=1, launches=1),
        "fusion": Dispatch(kernels=1, launches=1),
        "branch": Dispatch(asks_host=False),
        "copy": Dispatch(kernels=1, launches=0),
        "loop": Dispatch(asks_host=True),
        "test": Dispatch(kernels=1, launches=1),
        "slice": Dispatch(kernels=1, launches=1),
    }


def replay(plan, *lines, called="", hardware=GPU):
    module = Module(called + computation("ENTRY %main", *lines))
    return Replay(module, {"replica": 2, "data": 8}, hardware, plan=plan)


@pytest.mark.parametrize(("second", "is_serial"), [(0, True), (1, False)])
def test_the_network_and_a_hosts_links_carry_at_once_only_on_two_streams(second, is_serial):
    inside, between = (
        f"%s{i} = bf16[8,8] all-reduce-start(%x), replica_groups={groups}"
        for i, groups in enumerate(["[2,8]<=[16]", "[8,2]<=[2,8]T(1,0)"])
    )
    ends = [f"%d{i} = bf16[8,8] all-reduce-done(%s{i})" for i in range(2)]
    plan = {f"s{i}": Dispatch(f"communication_stream[{n}]") for i, n in enumerate((0, second))}
    expected = 128.5 + is_serial * (14 + 0.5 * 20 / 13)
    assert replay(plan, inside, between, *ends).now == pytest.approx(expected)


def test_the_gpu_waits_for_the_host_only_behind_short_kernels():
    lines = [f"%c{i} = bf16[8,8] copy(%x)" for i in range(10)]
    plan = {f"c{i}": Dispatch(kernels=1, launches=1) for i in range(10)}
    quick = replay(plan, *lines, hardware=dataclasses.replace(GPU, memory_bandwidth=1e18))
    assert quick.now == pytest.approx(10 * costs.HOST_LAUNCH_SECONDS)
    slow = replay(plan, *lines)
    assert slow.launching == pytest.approx(costs.HOST_LAUNCH_SECONDS + 9 * costs.KERNEL_GAP_SECONDS)
    assert slow.kernel_count == 10


@pytest.mark.parametrize(
    ("known", "tests"),
    [
        ('backend_config={"known_trip_count":{"n":"3"}}', 0),
        ('metadata={op_name="f/iterations[3.0000]/while"}', 4),
    ],
)
def test_the_host_stops_at_each_test_of_a_loop_whose_length_xla_does_not_know(known, tests):
    plan, body = {"l": Dispatch(asks_host=True)}, computation("%body", MATMUL.format(0))
    found = replay(plan, f"%l = () while(%x), body=%body, {known}", called=body)
    assert sum(found.syncs.values()) == tests
    assert found.now == pytest.approx(3 * 2.000004 + tests * costs.HOST_SYNC_SECONDS, abs=1e-9)


@pytest.mark.cuda
@pytest.mark.each_jax
def test_zero_and_tensor_parallelism_share_one_stream():
    found = report({"data": 2, "model": 8}, model="llama3-8b", layers=1, batch=2, seq=1024)
    assert set(found.collective_streams) - {"main"} == {"communication_stream[0]"}
    assert found.step_ms >= 0.95 * sum(c.ms for c in found.collectives)
    assert found.kernel_launches >= sum(span.stream == "compute" for span in found.timeline)
    assert found.host_synchronizations == 0
    parts = sum(found.compute_ms.values()) + found.exposed_ms + found.launch_ms
    assert parts == pytest.approx(found.step_ms)


@pytest.mark.cuda
@pytest.mark.each_jax
def test_a_while_loop_stops_the_host_and_a_scan_does_not():
    def inner(x):
        return jax.lax.while_loop(lambda y: y.sum() < 9, lambda y: y * 2, x)

    def step(function, x):
        return jax.lax.fori_loop(0, 100, lambda _, y: function(y), x)

    x = array(h100s(data=1), (128, 128))
    stopping, sound = (jshard.inspect(lambda x, f=f: step(f, x), x) for f in (inner, jnp.sin))
    assert (stopping.host_synchronizations, sound.host_synchronizations) == (200, 0)
    assert {x.code for x in stopping.findings} == {"host-synchronization", "unknown-time"}
    assert sound.findings == ()
