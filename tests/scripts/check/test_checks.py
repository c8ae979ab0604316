"""Each check passes on sound devices, and fails with advice when what it checks is broken."""

import collections
import dataclasses
import threading
import tomllib

import jax
import jax.numpy as jnp
import optax
import pytest

import jshard
import jshard.checkpoints
from jshard.nn.mixture import operation
from jshard.nn.recurrence import chunks
from jshard.nn.self_attention.blocks import Partial
from jshard.passes import fp8 as fp8_pass
from jshard.passes import quantizing
from jshard.scripts.check import running
from jshard.scripts.check.checks import CHECKS
from jshard.scripts.check.common import Check, Outcome, Setup
from jshard.scripts.check.kinds import (
    attention,
    collectives,
    devices,
    fp8,
    long_attention,
    mixers,
    nccl_memory,
    offloading,
    prediction,
    versions,
)
from jshard.sharding.scope import current_scope
from tests.hardware.fakes import GIB, attached
from tests.helpers import ROOT

# A fault takes monkeypatch and the Setup. It may give another Setup to check.
FAULTS = collections.defaultdict(list)


def fault(check, message):
    return lambda function: FAULTS[check].append((function, message))


@fault("versions", "jshard needs jax>=0.1.0,<0.2.0")
def jax_is_too_new(patch, setup):
    patch.setattr(versions, "JAX_RANGE", ((0, 1, 0), (0, 2, 0)))


@fault("versions", "process 1 has 0.1")
def hosts_differ(patch, setup):
    gather = versions.processes.gather

    def with_another(x):
        return [x, {**x, "flax": "0.1"}] if isinstance(x, dict) and "flax" in x else gather(x)

    patch.setattr(versions.processes, "gather", with_another)


@fault("versions", "jax-cuda13-plugin is 0.9.0, but jaxlib is 0.10.2")
def the_plugin_is_of_another_release(patch, setup):
    patch.setattr(versions, "installed", lambda: {"jaxlib": "0.10.2", "jax-cuda13-plugin": "0.9.0"})
    patch.setattr(versions, "cuda_plugins", lambda: [13])
    return Setup(attached("NVIDIA L4", "8.9"))


@fault("versions", "The cuDNN that JAX loads is 9.10, but the installed one is 9.29.0.40")
def another_cudnn_is_loaded(patch, setup):
    patch.setattr(versions, "installed", lambda: {"nvidia-cudnn-cu13": "9.29.0.40"})
    patch.setattr(versions, "cuda_plugins", lambda: [13])
    patch.setattr(versions.runtime, "cudnn_version", lambda: (9, 10))
    return Setup(attached("NVIDIA L4", "8.9"))


@fault("nccl-memory", "take 3.8 GiB of the 4.0 GiB that JAX leaves")
def nccl_takes_nearly_all_that_is_left(patch, setup):
    room_of, [card] = nccl_memory.room_of, attached("NVIDIA L4", "8.9", limit=20 * GIB)
    card.local_hardware_id = 0
    patch.setattr(nccl_memory, "driver_memory", lambda _: (GIB // 5, 24 * GIB))
    patch.setattr(nccl_memory, "room_of", lambda _: room_of(card))


@fault("devices", "several kinds: NVIDIA L4, Tesla T4")
def cards_are_mixed(patch, setup):
    return Setup([*attached("NVIDIA L4", "8.9"), *attached("Tesla T4", "7.5")])


@fault("devices", "A matmul is wrong on device 0 and 3 more")
def one_element_is_wrong(patch, setup):
    squared = devices.squared
    patch.setattr(devices, "squared", lambda x: squared(x).at[7, 7].add(1))


@fault("collectives", "The all-gather inside a host is wrong")
def shards_come_in_the_wrong_order(patch, setup):
    def gather(x, axis):
        return jax.lax.all_gather(x, axis)[::-1].ravel()

    patch.setitem(collectives.COLLECTIVES, "all-gather", gather)


@fault("collectives", "The all-reduce inside a host is wrong on device 2.")
def one_device_misses_a_sum(patch, setup):
    def reduce(x, axis):
        return jnp.where(jax.lax.axis_index(axis) == 2, x, jax.lax.psum(x, axis))

    patch.setitem(collectives.COLLECTIVES, "all-reduce", reduce)


@fault("collectives", "where the h100's profile has")
def links_are_slow(patch, setup):
    patch.setattr(collectives, "_seconds", lambda *_: 1.0)
    return running.make_setup(setup.devices, jshard.HARDWARE["h100"])


def replace_attention(patch, case, change):
    attend = attention.causal_attention
    patch.setattr(attention, "CASES", {case: attention.CASES[case]})
    patch.setattr(attention, "causal_attention", lambda *xs, **given: change(attend, *xs, **given))


@fault("attention", "with a window")
def the_window_is_one_too_long(patch, setup):
    replace_attention(patch, "a window", lambda f, *xs, window, **_: f(*xs, window=window + 1))


@fault("attention", "with packed documents")
def documents_see_each_other(patch, setup):
    replace_attention(patch, "packed documents", lambda f, *xs, **_: f(*xs))


@fault("attention", "key gradient with grouped heads")
def only_a_gradient_is_wrong(patch, setup):
    def change(attend, q, k, v, **_):
        return attend(q, k / 2 + jax.lax.stop_gradient(k / 2), v)

    replace_attention(patch, "grouped heads", change)


@fault("long-attention", "with one document, by all-gather")
def one_method_misses_the_first_keys(patch, setup):
    def change(attend, *xs, **_):
        return attend(*xs, window=300 if current_scope().context_method == "all-gather" else None)

    patch.setattr(long_attention, "CASES", {"one document": (False, None)})
    patch.setattr(long_attention, "TILE_CASES", {"one document": (False, None)})
    replace_attention(patch, "a window", change)


@fault("long-attention", "with packed documents, by tiles")
def tiles_are_joined_with_equal_weights(patch, setup):
    def joined(self, other):
        return other._replace(out=(self.out + other.out) / (1 + (self.lse > -jnp.inf))[..., None])

    patch.setattr(long_attention, "METHODS", ())
    patch.setattr(long_attention, "TILE_CASES", {"packed documents": (True, None)})
    patch.setattr(Partial, "joined", joined)


@fault("mixers", "with sinks is")
def sinks_get_no_gradient(patch, setup):
    def attend(q, k, v, sinks, **options):
        return mixers.softmax_attention(q, k, v, jax.lax.stop_gradient(sinks), **options)

    patch.setattr(mixers, "CASES", {"sinks": (attend, *mixers.CASES["sinks"][1:])})


@fault("mixers", "with the delta rule is")
def the_tokens_of_a_chunk_do_not_erase_each_other(patch, setup):
    patch.setattr(mixers, "CASES", {"the delta rule": mixers.CASES["the delta rule"]})
    patch.setattr(chunks, "_inverse", lambda lower: jnp.eye(lower.shape[-1]) + 0 * lower)


@fault("experts", "with collapsed routing")
def tokens_without_a_slot_are_dropped(patch, setup):
    patch.setattr(operation, "add_overflow", lambda layout, sizes, activation, y, *_: y)


@fault("fp8", "FP8 are 0.0% from")
def fp8_is_not_used(patch, setup):
    compiled = fp8.compiled
    patch.setattr(fp8, "compiled", lambda setup, is_fp8: compiled(setup, False))


@fault("fp8", "where its rounding gives")
def gradients_underflow(patch, setup):
    patch.setattr(quantizing, "_scale", lambda largest, dtype: jnp.float32(64))


@fault("fp8", "sum of 16,384 terms is")
def long_sums_lose_two_percent(patch, setup):
    matmul = fp8_pass._matmul
    patch.setattr(fp8_pass, "_matmul", lambda *xs: [0.98 * matmul(*xs)[0]])


@fault("offloading", "Offloaded steps are")
def a_layer_gets_a_wrong_input_back(patch, setup):
    run_layers = jshard.run_layers

    def with_wrong_inputs(layer, stack, x):
        wrong = jax.custom_vjp(layer)
        wrong.defvjp(
            lambda w, x: (layer(w, x), (w, x[::-1])), lambda saved, y: jax.vjp(layer, *saved)[1](y)
        )
        return run_layers(wrong, stack, x)

    patch.setattr(offloading.jshard, "run_layers", with_wrong_inputs)


@fault("step", "of the change in")
def gradients_are_one_percent_too_large(patch, setup):
    sgd = optax.sgd
    patch.setattr(optax, "sgd", lambda rate: sgd(1.01 * rate))


@fault("checkpoint", "came back changed")
def one_number_changes(patch, setup):
    load = jshard.checkpoints.load

    def damaged(*arguments):
        found = load(*arguments)
        found.state.params["up"] = found.state.params["up"].at[5, 5].add(1e-6)
        return found

    patch.setattr(jshard.checkpoints, "load", damaged)


@fault("memory", "A small step takes 1.0 GiB")
def the_step_takes_more_than_was_compiled(patch, setup):
    trial = dataclasses.replace(prediction.run_trial(setup), peak_bytes=2**30)
    patch.setattr(prediction, "run_trial", lambda _: trial)


@fault("time", "takes 30.0 ms (measured), and inspect says 10.0 ms")
def the_step_is_slow(patch, setup):
    trial = prediction.run_trial(setup)
    report = dataclasses.replace(trial.report, step_ms=10.0)
    trial = dataclasses.replace(trial, report=report, step_ms=30.0)
    patch.setattr(prediction, "run_trial", lambda _: trial)


@pytest.fixture(scope="module")
def four():
    return running.make_setup(jax.devices()[:4])


@pytest.mark.slow
@pytest.mark.parametrize("name", CHECKS)
def test_a_check_passes_and_fails_on_each_fault(name, four):
    """In one test, so that one process compiles what they share."""
    [sound] = running.run_checks({name: CHECKS[name]}, four, 600)
    assert sound.outcome.ok, sound.outcome
    assert sound.outcome.is_tested == (name not in ("time", "nccl-memory"))
    assert FAULTS[name], "Give this check a fault."
    for apply, message in FAULTS[name]:
        with pytest.MonkeyPatch.context() as patch:
            [broken] = running.run_checks({name: CHECKS[name]}, apply(patch, four) or four, 600)
        assert not broken.outcome.ok, apply.__name__
        assert message in broken.outcome.detail, broken.outcome
        assert broken.outcome.detail.endswith(CHECKS[name].advice)


def test_an_error_fails_one_check_and_a_hang_ends_them_all(four, capfd):
    release = threading.Event()
    checks = {
        "raises": Check(lambda _: 1 / 0, "Mend it."),
        "not a number": Check(lambda _: Outcome(True, "", {"x": float("nan")}), ""),
        "hangs": Check(lambda _: release.wait() and Outcome(True, ""), ""),
        "later": Check(lambda _: Outcome(True, ""), ""),
    }
    report = running.make_report(list(running.run_checks(checks, four, seconds=2)))
    release.set()
    raised, odd, stuck = report["checks"]
    assert (report["ok"], raised["ok"], odd["ok"], stuck["ok"]) == (False, False, True, False)
    assert raised["detail"] == "ZeroDivisionError: division by zero. Mend it."
    assert odd["figures"] == {"x": None}
    assert "raise --timeout" in stuck["detail"]
    assert "The hangs check is stuck" in capfd.readouterr().err


def test_the_range_of_jax_is_the_projects():
    oldest, too_new = (".".join(map(str, x)) for x in versions.JAX_RANGE)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert f"jax>={oldest},<{too_new}" in project["dependencies"]
