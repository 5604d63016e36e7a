import json
import subprocess
import sys

import psutil
import pytest
import torch

from examples.text_pairs import read_pairs
from tests.examples.conftest import EXAMPLES, TORCHRUN

MODEL, STEPS = "google-t5/t5-small", 5
PAIRS = [("a, b", 'say "é"'), ("two\nlines", "7")]
ROWS = [{"source": source, "target": target} for source, target in PAIRS]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", '\ufeffsource,target\r\n"a, b","say ""é"""\r\n"two\nlines",7\r\n\r\n'.encode()),
        ("a.CSV", 'id;target; source\n1;"say ""é""";a, b\n2;7;"two\nlines"'.encode("utf-16")),
        ("a.csv", 'sep=;\nMy "list, 2024;\n\nsource;target\na, b;"say ""é"""\n"two\nlines";7'.encode()),
        ("a.jsonl", "\r".join(map(json.dumps, ROWS)).encode("utf-16-le")),
        ("a.json", json.dumps(ROWS, indent=2).encode()),
        ("a.csv", 'Source, TARGET\n"a, b", "say ""é"""\n  \n"two\nlines", 7'.encode()),
        ("a.jsonl", b'{"source": "a, b", "target": "say \\"\\u00e9\\""}\r\n\n{"source": "two\\nlines", "target": 7}'),
    ],
)
def test_files_as_people_write_them_read_the_same(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert read_pairs(tmp_path / name, "source", "target") == PAIRS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b"source,target\na,b,c", "line 2 has 3 fields"),
        ("a.csv", b"input,target\na,b", "--source-field"),
        ("a.csv", b"source,target\n\xe9,b", "not UTF-8"),
        ("a.jsonl", b'{"source": "a", "target": "b"}\n{"sour', "line 2 is not JSON"),
        ("a.jsonl", b'{"source": null, "target": "b"}', "line 1 has null under 'source'"),
        ("a.csv", b"Title\nsource,target\na,b,c", "line 3 has 3 fields"),
        ("a.csv", b"source,target\n,a\n,b", "'source' is empty on every line"),
        ("a.jsonl", b'{"source": NaN, "target": "b"}', "line 1 has NaN under 'source'"),
        pytest.param("a.jsonl", b'{"a":' * 100_000, "nested too deeply", id="deep"),
        ("a.jsonl", b"[1]", "not a JSON object"),
    ],
)
def test_a_bad_file_is_refused_by_line(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        read_pairs(tmp_path / name, "source", "target")


def test_another_encoding_is_read_by_name(tmp_path):
    (tmp_path / "a.csv").write_bytes("source,target\n1 жди,wait".encode("cp1251"))
    assert read_pairs(tmp_path / "a.csv", "source", "target", "cp1251") == [("1 жди", "wait")]


def kill_after(words, *arguments):
    command = [sys.executable, *TORCHRUN, "--nproc-per-node", 2, EXAMPLES / "finetune_t5.py", *arguments]
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, text=True) as process:
        assert any(words in line for line in process.stdout)
        for each in (*psutil.Process(process.pid).children(recursive=True), process):
            each.kill()


@pytest.mark.wide
@pytest.mark.timeout(1500)
def test_a_killed_run_resumes_on_other_ranks_follows_one_process_and_exports(run_example, tmp_path, monkeypatch):
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

    monkeypatch.syspath_prepend(EXAMPLES)
    from finetune_t5 import encode, pairs_of_step, spelled_numbers

    arguments = ("--output", tmp_path, "--steps", STEPS, "--save-every", 2, "--no-dropout", "--target-length", 8)
    kill_after("step    3", *arguments)
    assert "resuming after step 2" in run_example("finetune_t5.py", *arguments, ranks=3)
    log = json.loads((tmp_path / "log.json").read_text())

    tokenizer, model = AutoTokenizer.from_pretrained(MODEL), AutoModelForSeq2SeqLM.from_pretrained(MODEL).eval()
    optimizer, expected = torch.optim.Adafactor(model.parameters(), lr=1e-3), []
    for step in range(STEPS):
        loss = model(**encode(tokenizer, pairs_of_step(spelled_numbers(2000)[16:], step, 8), 512, 8)).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        expected.append(loss.item())
    assert log["losses"] == pytest.approx(expected, abs=1e-3)

    exported = AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "model")
    sources = AutoTokenizer.from_pretrained(tmp_path / "model")(
        [row["source"] for row in log["validation"]], padding=True, return_tensors="pt"
    )
    outputs = tokenizer.batch_decode(
        exported.generate(**sources, num_beams=3, max_new_tokens=8), skip_special_tokens=True
    )
    assert len(outputs) == 16 and outputs == [row["output"] for row in log["validation"]]
