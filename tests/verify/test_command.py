"""The command refuses what it cannot verify, and its report holds nothing of the user's."""

import json
import shutil

import pytest

from core import cli
from core.config import EngineConfig
from core.testing.verify.privacy import Redactor


def test_the_report_has_no_path_of_the_users(verify, tiny_folder, tmp_path, monkeypatch, capsys):
    folder = shutil.copytree(tiny_folder, tmp_path / "someone's files" / "secret project")
    monkeypatch.setenv("TOLD", f"{folder} or secret project or letmein")
    flags = "-k", "short", "--download-dir", str(tmp_path), "--hf-token", "letmein"
    report = verify(folder, *flags, worker="DescribesItsFiles", attention="Indiscreet")
    assert "secret project" in capsys.readouterr().out

    text = json.dumps(report)
    for private in "someone", "secret", "letmein", "faulty.py", "Users", tmp_path.name:
        assert private not in text
    assert report["model"]["name"] is None
    assert report["options"]["also_given"] == ["download_dir", "hf_token"]
    assert report["capabilities"]["description"] == "kernels from <hidden>, 9 GB/s"
    [finding] = report["findings"]
    assert (finding["layer"], finding["op"]) == (0, "attention")
    assert finding["traceback"][-2].endswith(" in attend")
    assert finding["traceback"][-1].startswith("RuntimeError: no kernel for <hidden>")


@pytest.mark.parametrize(
    ("text", "redacted"),
    [
        ("cannot open ~/a/b.bin: I/O error", "cannot open <hidden>: I/O error"),
        ("in (file:///srv/x), dir=../up", "in (<hidden>), dir=<hidden>"),
        ('File "/a b/c d", line 3', "File <hidden>, line 3"),
        ("it's in /a/b and isn't there", "it's in <hidden> and isn't there"),
        ("transformers_modules.secret.model:3 in f", "transformers_modules.<hidden>:3 in f"),
        ("Bearer hf_" + "x" * 30, "Bearer <hidden>"),
    ],
)
def test_what_looks_private_is_hidden(text, redacted):
    assert Redactor(EngineConfig(model="an/example"))(text) == redacted


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (("--context", "2K"), "a context of 2,048 tokens, but only 1,024 fit"),
        (("--kv-cache-dtype", "fp8"), "cpu plugin cannot run"),
        (("--context", "5"), "must be 48 or more"),
        (("-k", "nothing"), "they are short context, mixed batch"),
        (("-k", "prefix", "--no-enable-prefix-caching"), "Nothing was verified"),
        (("--report", "absent/report.json"), "Cannot write the report"),
        (("--convert", "embed"), "embeds, scores or classifies"),
        (("--against", "transformers", "--load-format", "dummy"), "the weights are made up"),
    ],
)
def test_what_cannot_be_verified_is_refused(
    tiny_folder, tmp_path, monkeypatch, capsys, flags, said
):
    monkeypatch.chdir(tmp_path)
    assert cli.main(["verify", str(tiny_folder), "--device", "cpu", *flags]) == 1
    assert said in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("worker", "said"),
    [
        ("DoesNotOpen", "the driver is too old"),
        ("DoesNotStart", "array is too big"),
        ("DoesNotClose", "does not close"),
    ],
)
def test_a_worker_that_raises_outside_a_step_gets_a_report(verify, tiny_folder, worker, said):
    [finding] = verify(tiny_folder, "-k", "short", worker=worker)["findings"]
    assert said in finding["message"]
