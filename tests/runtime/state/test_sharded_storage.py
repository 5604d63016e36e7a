"""Exporters such as `save_pretrained` ask a tensor for its storage, and a sharded one has none."""

import pytest

import autopar
from tests.support.zoo import ZOO


def ask_for_storage():
    model = autopar.compile(ZOO["mlp"].model(), {"zero": 3})
    with pytest.raises(autopar.AutoparError, match="full_state_dict"):
        next(iter(model.state_dict().values())).untyped_storage()


def test_storage_of_a_sharded_weight_is_refused_with_the_way_to_export(ranks):
    ranks.run(2, ask_for_storage)
