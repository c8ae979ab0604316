"""The reader and the replay, on schedules small enough to work out by hand."""

import dataclasses

import pytest

import jshard
from jshard.inspection.compiled.collectives import device_groups
from jshard.inspection.compiled.hlo import Instruction, Module, origin
from jshard.inspection.replay import Replay

# A matmul below takes 2 s, and a gather 0.5 s of latency and 7 s of transfer in a host.
GPU = dataclasses.replace(
    jshard.HARDWARE["h100"],
    matmul_flops=512,
    memory_bandwidth=4096,
    host_bandwidth=16,
    network_bandwidth=1,
    collective_latency=0.5,
    pcie_bandwidth=32,
)
MATMUL = (
    "%m{0} = bf16[8,8]{{1,0}} dot(%x, %x), lhs_contracting_dims={{1}}, rhs_contracting_dims={{0}}"
)
START = "%s{0} = (bf16[1,8], bf16[8,8]) all-gather-start(%w), replica_groups={{}}, dimensions={{0}}"
DONE = "%d{0} = bf16[8,8] all-gather-done(%s{0})"
PARAMETERS = ["%x = bf16[8,8]{1,0} parameter(0)", "%w = bf16[1,8]{1,0} parameter(1)"]


def computation(name, *lines):
    *body, last = [*PARAMETERS, *lines]
    return "\n".join([f"{name} () -> () {{", *(f"  {x}" for x in body), f"  ROOT {last}", "}\n"])


def replay(*lines, called="", mesh=None):
    return Replay(Module(called + computation("ENTRY %main", *lines)), mesh or {"data": 8}, GPU)


def times(result):
    """Without the microseconds in which a matmul ramps up."""
    return round(result.now, 3), round(sum(result.waits.values()), 3)


def test_compute_between_a_start_and_its_done_hides_that_much():
    hidden = [MATMUL.format(i) for i in range(4)]
    assert times(replay(START.format(0), DONE.format(0), *hidden)) == (15.5, 7.5)
    assert times(replay(START.format(0), *hidden[:3], DONE.format(0), hidden[3])) == (9.5, 1.5)
    assert times(replay(START.format(0), *hidden, DONE.format(0))) == (8, 0)


def test_collectives_queue_on_one_stream():
    lines = [START.format(0), START.format(1), MATMUL.format(0), DONE.format(0), DONE.format(1)]
    assert times(replay(*lines)) == (15, 13)


@pytest.mark.parametrize(
    "lines",
    [
        [START.format(0) + ', backend_config={"is_sync":true}', MATMUL.format(0), DONE.format(0)],
        ["%g = bf16[8,8] all-gather(%w), replica_groups={}", MATMUL.format(0)],
    ],
)
def test_a_synchronous_collective_is_never_hidden(lines):
    assert times(replay(*lines)) == (9.5, 7.5)


@pytest.mark.parametrize("turns", [3, 10**7])
def test_a_loop_counts_every_turn(turns):
    body = computation("%body", START.format(0), MATMUL.format(0), DONE.format(0))
    loop = f'%l = () while(%x), body=%body, backend_config={{"known_trip_count":{{"n":"{turns}"}}}}'
    result = replay(loop, called=body)
    assert times(result) == pytest.approx((7.5 * turns, 5.5 * turns))
    assert [result.counts[x] for x in result.transfers] == [turns]


@pytest.mark.parametrize(
    ("groups", "axes", "hops", "seconds"),
    [
        ("[2,8]<=[16]", ("data",), 14, 2 * 128 * 7 / 8 / 16),
        ("[8,2]<=[2,8]T(1,0)", ("replica",), 7, 128 / 1),
        ("{}", ("replica", "data"), 14 + 4, 2 * 128 * 15 / 16 / 8),
    ],
)
def test_bandwidth_and_latency_depend_on_the_hosts_that_a_group_spans(groups, axes, hops, seconds):
    line = f"%r = bf16[8,8] all-reduce(%x), replica_groups={groups}"
    [transfer] = replay(line, mesh={"replica": 2, "data": 8}).transfers.values()
    latency = 0.5 * (6 + hops) / (6 + 7)
    assert (transfer.axes, transfer.seconds) == (axes, pytest.approx(latency + seconds))


def test_a_copy_to_the_host_takes_the_slots_time_and_can_be_hidden():
    start = "%c = (bf16[8,8]{1,0:S(5)}, bf16[8,8]{1,0}, u32[]) copy-start(%x)"
    done = "%d = bf16[8,8]{1,0:S(5)} copy-done(%c)"
    assert times(replay(start, done, MATMUL.format(0))) == (6, 4)
    assert times(replay(start, MATMUL.format(0), done)) == (4, 2)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("replica_groups={{0,2},{1,3}}", [[0, 2], [1, 3]]),
        ("source_target_pairs={{0,1},{1,0}}", [[0, 1], [1, 0]]),
        ("replica_groups=mesh['a'=2,'b'=2] {'a'}", [[0, 2], [1, 3]]),
        ("replica_groups=mesh['a'=2,'b'=2] {'b','a'}", [[0, 2, 1, 3]]),
        ("replica_groups=mesh['a'=4] {'a':(2)2}", [[0, 1], [2, 3]]),
        ("replica_groups=mesh['a'=2,'b'=2], device_ids=([2,2]T(1,0)) {'b'}", [[0, 2], [1, 3]]),
    ],
)
def test_each_spelling_of_groups(text, expected):
    assert device_groups(Instruction("", "", [], "", text), 4).tolist() == expected


def test_a_fusion_that_touches_one_layer_of_a_stack_pays_for_one():
    fused = computation(
        "%fused",
        "%stack = bf16[100,8,8] parameter(2)",
        "%layer = bf16[1,8,8] dynamic-slice(%stack, %w), dynamic_slice_sizes={1,8,8}",
        "%new = bf16[100,8,8] dynamic-update-slice(%stack, %layer, %w)",
    )
    result = replay("%f = bf16[100,8,8] fusion(%x, %w, %x), kind=kLoop, calls=%fused", called=fused)
    assert result.now == (128 + 128 + 16) / 4096


@pytest.mark.parametrize(
    "line",
    [
        '%c = bf16[8,8] custom-call(%x), custom_call_target="mystery"',
        "%c = bf16[8,8] quantum-leap(%x)",
        "%c = bf16[8,8] all-reduce(%x), replica_groups=some_new_syntax",
        "%c = () while(%x), body=%body",
        "%c = () conditional(%x), branch_computations={%body, %body}",
    ],
)
def test_what_is_not_understood_is_reported_and_never_free(line):
    result = replay(line, called=computation("%body", MATMUL.format(0)))
    assert [x.name for x in result.assumed] == ["c"]
    assert result.now > 0


def test_a_line_that_cannot_be_read_is_kept():
    assert replay("what is this", MATMUL.format(0)).module.unread == ["what is this"]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("jit(f)/gather[layers/3/up/kernel]/sharding_constraint", "layers/*/up/kernel"),
        ("jit(f)/reduce[attn/(k/kernel]/psum:q/kernel]/psum)", "attn/k/kernel"),
        ("jit(f)/(reduce[norm/scale]/psum:body/reduce[up/kernel]/psum)", "norm/scale"),
    ],
)
def test_a_collective_is_named_after_its_parameter(name, expected):
    assert origin(Module(""), Instruction("", "", [], "", f'op_name="{name}"')) == expected


def test_a_collective_with_no_record_is_named_after_its_operand():
    source = MATMUL.format(0) + ', metadata={op_name="jit(f)/dot_general"}'
    result = replay(source, "%r = bf16[1,8] reduce-scatter(%m0), replica_groups={}")
    assert [origin(result.module, x) for x in result.transfers] == ["jit(f)/dot_general"]
