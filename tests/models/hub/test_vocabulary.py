import jax
import numpy as np
import pytest

import jshard
from jshard.models import create, export, grow_vocabulary, load
from tests.helpers import assert_close, share


@pytest.mark.parametrize("preset", ["llama-tiny", "gpt2-tiny"])
def test_new_tokens_get_the_mean_logit_and_survive_export(tmp_path, preset):
    small = jax.jit(lambda: create(preset, layers=1, vocabulary=120))()
    sharded, _ = jshard.models.shard(small, jshard.make_mesh(data=2, model=4))
    grown = grow_vocabulary(sharded, 131)
    assert share(grown.embed.embedding[...]) == 8
    before, after = (jax.jit(lambda x: x(np.arange(8)[None]))(x) for x in (small, grown))
    means = np.repeat(before.mean(-1, keepdims=True), 11, -1)
    np.testing.assert_allclose(after, np.concatenate([before, means], -1), atol=1e-5)
    assert_close(load(export(grown, tmp_path)), grown, atol=0)
    assert grow_vocabulary(small, 7).config == small.config
