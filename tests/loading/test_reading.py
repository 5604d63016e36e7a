"""Which rank reads what, and what happens when the hub is slow or away."""

import os
import threading
from contextlib import contextmanager

import huggingface_hub
import pytest
import torch
import torch.distributed as dist
from huggingface_hub.errors import LocalEntryNotFoundError
from safetensors.torch import save_file
from torch import nn

import autopar
from autopar import AutoparError
from autopar.loading.files import Stored
from autopar.runtime.comm.world import World
from tests.module.test_pretrained import assert_same, saved
from tests.support.marks import sweep

LAYOUTS = {
    "zero3": (2, {"zero": 3}, 0.5),
    "even": (3, {"zero": 3, "partition": "even"}, 1 / 3),
    "pp": (2, {"pp": 2}, 0.5),
    "tp": (2, {"tp": 2}, 0.75),  # Of a matrix that is split by columns, all rows are read.
    "tp_even": (4, {"tp": 2, "zero": 3, "partition": "even"}, 0.5),
}


def blocks():
    return nn.Sequential(*(nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 16)) for _ in range(4)))


def stored(folder, seed=0):
    torch.manual_seed(seed)
    state = dict(blocks().state_dict())
    folder.mkdir(exist_ok=True)
    save_file(state, folder / "model.safetensors")
    return state


def load(weights, strategy, **options):
    """The elements that this rank has read and been sent, and the model's state."""
    counts, read_only, broadcast = {"read": 0, "sent": 0}, Stored.read_only, World.broadcast

    def reading(self, runs):
        counts["read"] += sum(map(len, runs))
        return read_only(self, runs)

    def sending(self, tensor, *args, **kwargs):
        counts["sent"] += tensor.numel()
        broadcast(self, tensor, *args, **kwargs)

    with torch.device("meta"):
        model = blocks()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Stored, "read_only", reading)
        patch.setattr(World, "broadcast", sending)
        model = autopar.compile(model, strategy, weights=weights, example_inputs=torch.ones(4, 16), **options)
    return counts, autopar.full_state_dict(model)


@pytest.mark.parametrize("layout", sweep(LAYOUTS, ["even", "tp"]))
def test_each_rank_reads_its_own_slices(ranks, tmp_path, layout):
    expected, (size, strategy, share) = stored(tmp_path), LAYOUTS[layout]
    total = sum(each.numel() for each in expected.values())
    for counts, state in ranks.run(size, load, tmp_path, strategy):
        assert_same(state, expected)
        assert counts["sent"] == 0 and 0 < counts["read"] <= 1.1 * share * total


def load_on_another_machine(folder, elsewhere):
    """Rank 1 finds what is in `elsewhere` under rank 0's path."""
    opened = type(folder).open

    def redirected(path, *args, **kwargs):
        return opened(elsewhere / path.name if path.parent == folder else path, *args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        if dist.get_rank():
            patch.setattr(type(folder), "open", redirected)
        return load(folder, {"zero": 3})


@pytest.mark.parametrize("has_other_weights", [False, True])
def test_a_rank_that_does_not_see_the_same_files_gets_rank_0s_values(ranks, tmp_path, has_other_weights):
    expected = stored(tmp_path / "here")
    if has_other_weights:
        stored(tmp_path / "there", seed=1)
        status = (tmp_path / "here" / "model.safetensors").stat()
        os.utime(tmp_path / "there" / "model.safetensors", ns=(status.st_atime_ns, status.st_mtime_ns))
    counts, state = ranks.run(2, load_on_another_machine, tmp_path / "here", tmp_path / "there")[1]
    assert counts["read"] == 0
    assert_same(state, expected)


def fail_to_read(folder):
    def fail(*args):
        raise OSError("Stale file handle")

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Exception, match="Stale file handle"):
        if dist.get_rank():
            patch.setattr(Stored, "read_only", fail)
        load(folder, {"zero": 3})


def test_a_read_that_fails_on_one_rank_raises_on_all(ranks, tmp_path):
    stored(tmp_path)
    ranks.run(2, fail_to_read, tmp_path)


@contextmanager
def hub(folder, unreachable=(), absent=(), before=lambda: None):
    """A hub with the files of `folder`, and a cache that knows those which are `absent`."""

    def download(name, file, revision=None):
        before()
        if file in unreachable or not (folder / file).exists():
            raise LocalEntryNotFoundError("Not cached.") from ConnectionError("Network is unreachable")
        return str(folder / file)

    def cached(name, file, revision=None):
        if file in absent:
            return huggingface_hub._CACHED_NO_EXIST
        return str(folder / file) if file not in unreachable and (folder / file).exists() else None

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(huggingface_hub, "hf_hub_download", download)
        patch.setattr(huggingface_hub, "try_to_load_from_cache", cached)
        patch.setattr(huggingface_hub, "is_offline_mode", lambda: False)
        yield


def download_slowly(folder, timeout):
    """The download ends only once rank 0 has waited for it for longer than `timeout`."""
    done, rounds, maximum = threading.Event(), [], World.maximum

    def counting(self, activity, *args, **kwargs):
        rounds.append(activity)
        if rounds.count("fetching the weights") > 6:
            done.set()
        return maximum(self, activity, *args, **kwargs)

    dist.barrier()
    with hub(folder, before=done.wait), pytest.MonkeyPatch.context() as patch:
        patch.setattr(World, "maximum", counting)
        return load("someone/model", {"zero": 3}, timeout=timeout)[1]


@pytest.mark.wide
def test_a_download_may_take_longer_than_the_timeout(ranks, tmp_path):
    expected = stored(tmp_path)
    assert_same(ranks.run(2, download_slowly, tmp_path, 20)[1], expected)


def test_a_network_failure_does_not_read_as_a_missing_file(tmp_path):
    original = saved("llama", tmp_path, max_shard_size="4KB")
    files = [each.name for each in tmp_path.iterdir()]
    for file in (
        "model.safetensors.index.json",
        "config.json",
        "generation_config.json",
        max(f for f in files if "-of-" in f),
    ):
        with hub(tmp_path, unreachable=[file]), pytest.raises(AutoparError, match=r"not be reached.*is unreachable"):
            autopar.from_pretrained("someone/model")
    (tmp_path / "generation_config.json").unlink()
    with hub(tmp_path, absent=["generation_config.json"]):
        assert_same(autopar.from_pretrained("someone/model").state_dict(), original.state_dict())
    absent = ["model.safetensors", "model.safetensors.index.json"]
    with hub(tmp_path, unreachable=files, absent=absent), pytest.raises(AutoparError, match="the hub has no model"):
        autopar.from_pretrained("someone/model")
