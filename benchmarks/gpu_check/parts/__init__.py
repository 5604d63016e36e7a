"""The parts, in the order in which they run. Each is a function from the machine to its checks."""

from benchmarks.gpu_check.parts import attention, device, inductor, offload, precision, race, ranks, rehearsal, skipping

PARTS = {
    "device": device.checks,
    "zero": ranks.zero_checks,
    "tp": ranks.tp_checks,
    "pp": ranks.pp_checks,
    "ep": ranks.ep_checks,
    "cp": ranks.cp_checks,
    "mesh": ranks.mesh_checks,
    "attention": attention.checks,
    "skipping": skipping.checks,
    "precision": precision.checks,
    "offload": offload.checks,
    "inductor": inductor.checks,
    "rehearsal": rehearsal.checks,
    "race": race.checks,
}
