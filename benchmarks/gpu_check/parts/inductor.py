"""`compiler="inductor"` against the reference, at lengths that change from step to step."""

from benchmarks.gpu_check import models
from benchmarks.gpu_check.checks import Check
from benchmarks.gpu_check.comparison import against_reference
from benchmarks.gpu_check.machine import Machine
from benchmarks.gpu_check.training import Trial

INDUCTOR = {"compiler": "inductor"}


def checks(machine: Machine) -> list[Check]:
    # The fused ops build the bias, whose rows must still be padded for the attention kernel.
    biased = Trial(INDUCTOR, models.BiasedDecoder, models.tokens_only)
    recomputed = Trial(INDUCTOR | {"precision": "bf16", "recompute": "full"}, inputs=models.padded, dropout=0.3)
    return [
        against_reference("Llama", Trial(INDUCTOR)),
        against_reference("bias per head", biased),
        against_reference("bf16, padded, dropout, recompute", recomputed),
        against_reference("stage 3 on two ranks", Trial(INDUCTOR | {"zero": 3}), machine.launch(2)),
    ]
