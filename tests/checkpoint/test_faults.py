"""Whatever stops a save, all ranks hear of it and the last checkpoint loads."""

import os
import random
import resource
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import autopar
from autopar.checkpoint import saving
from tests.checkpoint.job import Job, assert_same
from tests.support.marks import sweep

SHARDED = {"zero": 3, "partition": "even"}
TIMEOUT_SECONDS = 3
SLACK_SECONDS = 3
CLASSES = 20_000
REFUSED = 7


@contextmanager
def small_disk():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def fill_the_disk(path):
    job = Job(SHARDED)
    job.save(path, note="good")
    for full, background in [(0, False), (1, False), (0, True), (1, True)]:
        limit = small_disk() if dist.get_rank() == full else nullcontext()
        with limit, pytest.raises(autopar.AutoparError, match="File too large"):
            job.save(path, background, note="bad").wait()
        assert job.load(path)["note"] == "good"
    with small_disk() if dist.get_rank() else nullcontext():
        pending = job.save(path, background=True)
        while not pending.done():
            time.sleep(0.01)
    with pytest.raises(autopar.AutoparError, match=r"background save .* failed"):
        job.save(path)
    with pytest.raises(autopar.AutoparError, match="Cannot write the checkpoint"):
        job.save(path / "autopar-checkpoint.json" / "below a file")
    assert job.save(path, background=True).result() == path
    job.load(path)


def test_full_disk_or_unwritable_folder_is_an_error_on_all_ranks(ranks, tmp_path):
    ranks.run(2, fill_the_disk, tmp_path)
    assert sorted(each.name for each in tmp_path.glob("*/*")) == ["rank-0.bin", "rank-1.bin"]


def edit_while_saving(path):
    job, edited, write = Job(SHARDED), threading.Event(), saving.write_parts
    job.train(1)
    expected, history = job.state(), [1]
    with mock.patch.object(saving, "write_parts", lambda *args: edited.wait(60) and write(*args)):
        pending = job.save(path, background=True, history=history)
        job.train(1)
        history.append(2)
        assert not pending.done()
        edited.set()
        assert job.load(path)["history"] == [1]
    assert_same(job.state(), expected)


def test_background_save_holds_the_state_at_its_call(ranks, tmp_path):
    ranks.run(2, edit_while_saving, tmp_path)


def disagree(path):
    job, rank = Job(SHARDED), dist.get_rank()
    with pytest.raises(autopar.AutoparError, match="only_here"):
        job.save(path, **({"only_here": 1} if rank else {}))
    with pytest.raises(autopar.AutoparError, match="rank 1 is in full_state_dict"):
        autopar.full_state_dict(job.model) if rank else job.save(path)
    job.save(path)
    if rank == 0:
        file = next(path.glob("*/rank-1.bin"))
        file.write_bytes(bytes([(data := file.read_bytes())[0] ^ 1]) + data[1:])
    other = Job(SHARDED, seed=1)
    before = other.state()
    with pytest.raises(autopar.AutoparError, match=r"rank-1\.bin is corrupted"):
        other.load(path)
    assert_same(other.state(), before)


def test_fault_that_one_rank_sees_stops_all(ranks, tmp_path):
    ranks.run(2, disagree, tmp_path)


def call_alone(action, path):
    dist.barrier()
    job = Job(SHARDED, timeout=TIMEOUT_SECONDS)
    job.save(path)
    if dist.get_rank():
        return None
    start = time.monotonic()
    with pytest.raises(autopar.AutoparError, match=rf"in autopar\.{action}.*rank 0 alone"):
        getattr(job, action)(path)
    return time.monotonic() - start


@pytest.mark.parametrize("action", sweep(["save", "load"], []))
def test_call_on_rank_zero_only_raises_within_the_timeout(ranks, tmp_path, action):
    assert ranks.run(2, call_alone, action, tmp_path)[0] < TIMEOUT_SECONDS + SLACK_SECONDS


def lose_a_writer(path):
    dist.barrier()
    job = Job(SHARDED, timeout=TIMEOUT_SECONDS)
    job.save(path, note="good")
    if dist.get_rank():
        with mock.patch.object(saving.markers, "write_and_commit"):
            job.save(path, background=True, note="bad").wait()
        return
    with pytest.raises(autopar.AutoparError, match=r"Ranks \[1\] have exited"):
        job.save(path, background=True, note="bad").wait()


@pytest.mark.wide
def test_background_save_gives_up_on_a_lost_rank(ranks, tmp_path):
    ranks.run(2, lose_a_writer, tmp_path)
    assert Job({}).load(tmp_path)["note"] == "good"


def save_for_ever(folder, store, rank, background, ready):
    """Each save holds its own number throughout, so a mixture of two would show."""
    dist.init_process_group("gloo", store=dist.FileStore(str(store), 2), rank=rank, world_size=2)
    job = Job(SHARDED, classes=CLASSES)
    job.load(folder / "checkpoint")
    os.write(ready, b".")
    while True:
        job.step += 1
        for each in job.model.parameters():
            each.data.fill_(job.step)
        if pending := job.save(folder / "checkpoint", background):
            pending.wait()
        (folder / f"finished {job.step}").touch()


def forked(function, *args):
    if process := os.fork():
        return process
    try:
        function(*args)
    except autopar.AutoparError:
        os._exit(REFUSED)
    finally:
        os._exit(1)


def kill_twenty_times(folder):
    """The ranks are forked from this process, which has already imported all that compiling and saving need."""
    dist.destroy_process_group()
    job, chance, path, interrupted = Job({}, classes=CLASSES), random.Random(0), folder / "checkpoint", 0
    for each in job.model.parameters():
        each.data.zero_()
    job.save(path)
    for kill in range(20):
        background, (heard, ready) = kill % 2, os.pipe()
        processes = [
            forked(save_for_ever, folder, folder / f"store {kill}", rank, background, ready) for rank in (0, 1)
        ]
        os.close(ready)
        with open(heard, "rb") as pipe:
            assert pipe.read(2) == b".."
        time.sleep(chance.uniform(0.02, 0.5))
        chance.shuffle(processes)
        # Beside a background save the survivor would wait for the timeout, so it is killed too.
        for each in processes[: 1 + background]:
            os.kill(each, signal.SIGKILL)
        codes = [os.waitstatus_to_exitcode(os.waitpid(each, 0)[1]) for each in processes]
        assert codes == [-signal.SIGKILL, -signal.SIGKILL if background else REFUSED]
        interrupted += len(list(path.iterdir())) > 2
        job.load(path)
        assert job.step >= max((int(each.name.split()[1]) for each in folder.glob("finished *")), default=0)
        assert all(torch.all(each == job.step) for each in job.model.parameters())
    assert interrupted and job.step
    job.save(path)
    assert len(list(path.iterdir())) == 2


@pytest.mark.wide
def test_twenty_kills_lose_no_checkpoint(ranks, tmp_path):
    ranks.run(1, kill_twenty_times, tmp_path, deadline=280)


SCRIPT = """
import errno, sys, time, torch, autopar
from autopar.checkpoint import saving
write = saving.write_parts
def late(*args):
    time.sleep(1)
    if sys.argv[2] == "fails":
        raise OSError(errno.ENOSPC, "No space left on device")
    return write(*args)
saving.write_parts = late
autopar.save(sys.argv[1], autopar.compile(torch.nn.Linear(2, 2), {"zero": 0}), background=True)
"""


@pytest.mark.parametrize("outcome", sweep(["works", "fails"], []))
def test_exit_waits_for_a_background_save_and_reports_its_failure(tmp_path, outcome):
    done = subprocess.run([sys.executable, "-c", SCRIPT, tmp_path, outcome], capture_output=True, text=True)
    fails = outcome == "fails"
    assert (done.returncode, "No space left" in done.stderr) == (int(fails), fails), done.stderr
    assert (tmp_path / "autopar-checkpoint.json").exists() != fails
