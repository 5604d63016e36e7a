"""Whichever file-system step of an export is its last, the folder holds the old export or the new one, whole."""

import io
import itertools
import os
import shutil
from contextlib import contextmanager

import peft
import pytest
import torch
import transformers

import autopar
from autopar import AutoparError
from tests.support.marks import sweep

STEPS = [(os, name) for name in ("replace", "rename", "link", "symlink", "unlink", "rmdir", "mkdir", "fsync")]
STEPS.append((io, "open"))
SIZES = {"single": "5GB", "two": 1500, "three": 1000}
OTHERS = {"tokenizer.json": "{}", "README.md": "Mine.", "notes/run.txt": "Mine too."}


def llama(vocabulary):
    sizes = {"hidden_size": 8, "intermediate_size": 4, "num_hidden_layers": 1, "num_attention_heads": 2}
    torch.manual_seed(vocabulary)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=vocabulary, **sizes))
    model.generation_config.max_length = vocabulary
    return model


@contextmanager
def before_each_step(action):
    is_inside = False

    def watched(function):
        def step(*args, **kwargs):
            nonlocal is_inside
            if not is_inside:
                is_inside = True
                try:
                    action()
                finally:
                    is_inside = False
            return function(*args, **kwargs)

        return step

    with pytest.MonkeyPatch.context() as patch:
        for module, name in STEPS:
            patch.setattr(module, name, watched(getattr(module, name)))
        yield


def listing(folder):
    """What a reader sees, and which names are links."""
    paths = (each for each in sorted(folder.rglob("*")) if ".autopar-export" not in each.parts and not each.is_dir())
    return tuple((str(p.relative_to(folder)), p.is_symlink(), p.exists() and p.read_bytes()) for p in paths)


def states_after_kills(folder, save):
    """A copy of the folder before each step, where a reader would see anything new."""
    copies = {}

    def copy():
        if (seen := listing(folder)) not in copies:
            copies[seen] = shutil.copytree(folder, folder.with_name(f"kill{len(copies)}"), symlinks=True)

    with before_each_step(copy):
        save()
    copy()
    return list(copies.values())


def with_other_files(folder):
    for name, text in OTHERS.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def vocabulary_of_whole_export(folder):
    loaded, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    expected = llama(loaded.config.vocab_size)
    for model in (loaded, autopar.from_pretrained(folder, {"zero": 0})):
        torch.testing.assert_close(dict(model.state_dict()), dict(expected.state_dict()), rtol=0, atol=0)
        assert model.generation_config.max_length == loaded.config.vocab_size
    assert {name: (folder / name).read_text() for name in OTHERS} == OTHERS
    return loaded.config.vocab_size


@pytest.mark.parametrize(
    ("old", "new", "whole"),
    sweep(
        [(*each, False) for each in itertools.product(SIZES, SIZES)] + [("two", "two", True)],
        [("single", "two", False)],
    ),
)
def test_a_kill_leaves_the_old_export_or_the_new(tmp_path, old, new, whole):
    folder = with_other_files(tmp_path / "export")
    autopar.compile(llama(10)).save_pretrained(folder, max_shard_size=SIZES[old])
    model = autopar.compile(llama(11))
    options = {"max_shard_size": SIZES[new]} | ({"state_dict": autopar.full_state_dict(model)} if whole else {})
    states = states_after_kills(folder, lambda: model.save_pretrained(folder, **options))
    found = list(map(vocabulary_of_whole_export, states))
    assert found == sorted(found) and (found[0], found[-1]) == (10, 11) and len(found) > 4
    assert not any(is_link for _, is_link, _ in listing(folder))
    for state in states:
        model.save_pretrained(state, **options)
        assert listing(state) == listing(folder) and not (state / ".autopar-export").exists()


def contents(folder):
    return {name: content for name, _, content in listing(folder) if content is not False}


@pytest.mark.wide
def test_an_error_at_any_step_leaves_a_whole_export_and_so_does_a_second_kill(tmp_path):
    start = with_other_files(tmp_path / "start")
    autopar.compile(llama(10)).save_pretrained(start, max_shard_size=SIZES["three"])
    model = autopar.compile(llama(11))
    model.save_pretrained(with_other_files(tmp_path / "end"))
    exports = [contents(start), contents(tmp_path / "end")]
    for last in itertools.count():
        folder, steps = shutil.copytree(start, tmp_path / str(last) / "export"), itertools.count()

        def fail(steps=steps, last=last):
            if next(steps) >= last:
                raise OSError("Input/output error")

        try:
            with before_each_step(fail):
                model.save_pretrained(folder)
        except AutoparError as error:
            assert "Input/output error" in str(error)
        else:
            break
        assert contents(folder) in exports
        for state in states_after_kills(folder, lambda folder=folder: model.save_pretrained(folder)):
            assert contents(state) in exports
    assert last > 30 and contents(folder) == exports[1]


@pytest.mark.wide
def test_a_kill_leaves_the_old_adapters_or_the_new(tmp_path):
    folder = with_other_files(tmp_path / "export")
    tuned = {r: peft.get_peft_model(llama(10), peft.LoraConfig(r=r, init_lora_weights=False)) for r in (2, 3)}
    autopar.compile(tuned[2]).save_pretrained(folder)
    model, found = autopar.compile(tuned[3]), set()
    for state in states_after_kills(folder, lambda: model.save_pretrained(folder)):
        loaded = peft.PeftModel.from_pretrained(llama(10), state)
        found.add(rank := loaded.peft_config["default"].r)
        torch.testing.assert_close(loaded.state_dict(), tuned[rank].state_dict(), rtol=0, atol=0)
        assert "Mine." in (state / "README.md").read_text()
    assert found == {2, 3}


def unsupported(*args, **kwargs):
    raise OSError("Operation not supported")


def test_without_hard_links_the_old_files_are_copied(tmp_path, monkeypatch):
    folder = with_other_files(tmp_path / "export")
    monkeypatch.setattr(os, "link", unsupported)
    autopar.compile(llama(10)).save_pretrained(folder)
    old, model = contents(folder), autopar.compile(llama(11))
    states = states_after_kills(folder, lambda: model.save_pretrained(folder))
    assert all(contents(each) in (old, contents(folder)) for each in states)
    assert vocabulary_of_whole_export(folder) == 11


def test_without_symbolic_links_one_file_is_replaced_and_several_are_kept_apart(tmp_path, monkeypatch):
    folder = with_other_files(tmp_path / "export")
    monkeypatch.setattr(os, "symlink", unsupported)
    untrained = llama(10)
    untrained.lm_head.weight.data.zero_()
    for model in (untrained, llama(10)):
        autopar.compile(model).save_pretrained(folder)
    with pytest.raises(AutoparError, match="takes no symbolic links"):
        autopar.compile(llama(11)).save_pretrained(folder)
    (kept,) = folder.glob("export-*")
    assert [vocabulary_of_whole_export(each) for each in (folder, with_other_files(kept))] == [10, 11]
