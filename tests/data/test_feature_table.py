import types

import jax
import numpy as np
import pytest

from reformer_jax.config import DataConfig
from reformer_jax.data import feature_table
from reformer_jax.data.batches import GraphBatches
from reformer_jax.data.dataset import Dataset
from reformer_jax.data.mixture import Mixture
from reformer_jax.errors import UserError
from reformer_jax.runtime.sharding import Placement
from tests import tiny


@pytest.mark.parametrize("rows_at_once", [3, 4096])
def test_batches_keep_every_bit(rows_at_once, tiny_data, monkeypatch):
    """With images that have no boxes, too many or no features, hidden features, and empty rows."""
    monkeypatch.setattr(feature_table, "_ROWS_AT_ONCE", rows_at_once)
    graphs, placement = Dataset(tiny_data[0]), Placement.of()
    split = Mixture([graphs, graphs.without_features(), graphs]).split("train")
    card = tiny.card(feature_dim=graphs.feature_dim, max_regions=4)
    sent, numbered = (
        GraphBatches(
            split, card, DataConfig(hide_features=0.3, on_devices=choice), 81, 1, [0], split.has_graph * 1.0
        )
        for choice in (False, True)
    )
    expected, found = sent(0, np.arange(84)), numbered(0, np.arange(84))
    features = feature_table.look_up(numbered.table.put(placement), found.regions.features, placement)
    assert expected.regions.features.any() and found.regions.features.shape == (84, 4, 1)
    found = found._replace(regions=found.regions._replace(features=np.asarray(features)))
    assert jax.tree.map(np.ndarray.tobytes, found) == jax.tree.map(np.ndarray.tobytes, expected)


def test_a_table_that_does_not_fit_is_refused(tiny_data):
    table = feature_table.FeatureTable(Dataset(tiny_data[0]).split("train"))
    device = types.SimpleNamespace(memory_stats=lambda: {"bytes_limit": 16e9, "bytes_in_use": 1e9})
    table._check_room(device, rows=1000)
    with pytest.raises(UserError, match=r"has room for 11\.0\. Use more devices, or .*on_devices=False"):
        table._check_room(device, rows=10**10)
