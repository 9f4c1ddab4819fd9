"""The two oracles of the MTP head agree with each other."""

import numpy as np
import pytest
from support import mtp
from support.converted import TOKENS


@pytest.mark.parametrize("count", [1, 2, 18, 75])  # from 18 on, drafts are past the indexer's budget
@pytest.mark.parametrize("name", mtp.WITH_FORMULAS)
def test_the_formulas_give_llama_cpps_drafts(name, count):
    expected = mtp.llamacpp_drafts(mtp.head_file(name), TOKENS[:count], 5)
    assert expected.std() > 0.3
    np.testing.assert_allclose(mtp.reference(name, TOKENS[:count], 5), expected, atol=1e-4)


def test_the_heads_indexer_matters():
    model = mtp.Formulas(mtp.head_file("qwen4exp"))
    states = model.trunk(TOKENS)
    sparse = model.head(TOKENS, states)[0]
    model.keys["attention.indexer.top_k"] = len(TOKENS)
    change = abs(model.head(TOKENS, states)[0] - sparse).max(1)
    assert change[:19].max() == 0 and change[19:].min() > 1e-3
