import numpy as np
import pandas as pd
import pytest

import kernelscale as ks
from kernelscale.experiments.scorecard import OURS, PEER, by_distance, error_ratios, published


def test_a_cell_that_the_peer_does_not_answer_has_no_ratio():
    card = pd.DataFrame({"table": list("aabb"), "holdout": "gaps", "method": [OURS, PEER] * 2})
    assert error_ratios(card.assign(mean=[1, 4, 1, np.nan])).to_dict() == {("a", "gaps"): 0.25}


def test_another_method_is_binned_by_our_distances():
    ours = pd.DataFrame({"gap": [0.5, 0.0, 3.0], "apart": [0.0, 0.2, 4.0]})
    other = pd.DataFrame({"true_ms": 1.0, "latency_ms": [1.1, 1.3, 2.0], "error": [0.1, 0.3, 1.0]})
    found = by_distance(other, ours).set_index("distance")["mean"]
    assert found.to_dict() == pytest.approx({"up to 0.5": 20, "over 3": 100})


def test_an_unknown_result_lists_the_known_ones():
    with pytest.raises(ks.KernelscaleError, match=r"Choose from: .*scorecard"):
        published("../pyproject")
