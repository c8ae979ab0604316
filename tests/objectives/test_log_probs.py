"""`log_probs`, for rows of one text and for texts that share a prompt."""

import jax
import numpy as np
import optax
import pytest

import jshard
import jshard.models
from jshard.data.examples import Shape, shared_row
from jshard.models.layers.branches import by_text
from tests.helpers import assert_matches_plain_run
from tests.objectives.samples import from_whole_logits


@pytest.mark.parametrize("preset", ["llama-tiny", "gpt2-tiny"])
def test_texts_that_share_a_prompt_score_as_they_do_alone(preset):
    model = jshard.models.create(preset, layers=1)
    prompt, rests = [5, 6, 7, 8], [[9, 10, 11], [12], [13, 14]]
    row = jax.tree.map(lambda x: x[None], shared_row(prompt, rests, Shape(12, 3, 8)))
    tokens = np.array([np.pad([*prompt, *x], (0, 4 - len(x))) for x in rests])
    mask = (np.arange(8) >= 4) & (tokens > 0)

    @jax.jit
    def three_ways(model):
        shared = jshard.models.log_probs(model, row, temperature=0.7)
        apart = jshard.models.log_probs(model, {"tokens": tokens, "mask": mask}, temperature=0.7)
        return (
            by_text(shared, row["branches"])[0],
            apart,
            from_whole_logits(model, tokens, mask, 0.7),
        )

    *found, expected = three_ways(model)
    assert np.count_nonzero(expected) == 6
    np.testing.assert_allclose(found, [expected] * 2, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("sizes", [{"context": 4, "model": 2}, {"stage": 2, "context": 4}])
def test_shared_prompts_cross_the_context_axis_without_being_made_whole(sizes, capfd):
    model = jax.jit(lambda: jshard.models.create("llama-tiny", scan=True))()
    texts = [([5, 6, 7, 8, 9], [[9, 10, 11], [12, 3]]), ([4], [range(1, 8), [2, 3, 4]])]
    rows = [shared_row(prompt, [*map(list, rests)], Shape(16, 2, 8)) for prompt, rests in texts]
    batch = jax.tree.map(lambda *xs: np.stack(xs), *rows)

    def loss(model, batch):
        chosen, rejected = by_text(jshard.models.log_probs(model, batch), batch["branches"]).T.sum(
            0
        )
        return (rejected - 2 * chosen).mean() / 10

    mesh, options = jshard.make_mesh(**sizes), {"microbatches": sizes.get("stage", 1)}
    plan = jshard.make_plan(model, mesh, jshard.models.rules(model), **options)
    assert_matches_plain_run(loss, model, optax.sgd(0.1), [batch], plan)
    assert "involuntary full remat" not in capfd.readouterr().err.lower()


def test_branches_with_segments_are_refused():
    batch = dict.fromkeys(("tokens", "mask", "segments"), np.ones((1, 4), int))
    model = jax.eval_shape(lambda: jshard.models.create("llama-tiny", layers=1))
    with pytest.raises(jshard.ShardingError, match="With branches"):
        jshard.models.log_probs(model, batch | {"branches": np.zeros((1, 2, 4), int)})
