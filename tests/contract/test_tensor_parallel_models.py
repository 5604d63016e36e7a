import pytest

from tests.support.marks import sweep
from tests.support.reference import check_training

MODELS = ["gpt2", "llama", "t5", "bert", "vit", "lora_llama", "transformer_encoder", "nanogpt", "mixtral", "mlp"]
MESHES = [(1, 2), (1, 4), (2, 2)]
QUICK = {("llama", 1, 2, True), ("gpt2", 1, 2, False)}
CASES = [(name, dp, tp, flag) for name in MODELS for dp, tp in MESHES for flag in (False, True)]


@pytest.mark.parametrize(("name", "dp", "tp", "sequence_parallel"), sweep(CASES, QUICK))
def test_tensor_parallel_training_follows_the_reference(ranks, name, dp, tp, sequence_parallel):
    strategy = {
        "tp": tp,
        "sequence_parallel": sequence_parallel,
        "zero": (MODELS.index(name) + 2 * sequence_parallel) % 4,
    }
    ranks.run(dp * tp, check_training, name, strategy)
