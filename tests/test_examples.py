"""Runs the example scripts with short schedules."""

import json
import re

import pytest

import jaxcount
from examples import contest as contest_example
from examples import custom_decoder


def test_custom_decoder_example_compares_two_decoders(contest, tmp_path, capsys):
    custom_decoder.main(["--data", str(contest), "--out", str(tmp_path), "--crop=32", "--steps=20", "--seeds=2"])
    baseline, custom = json.loads((tmp_path / "sweep.json").read_bytes())["variants"]
    assert len(baseline["member_mae"]) == len(custom["member_mae"]) == 2
    assert custom["parameters"] > baseline["parameters"]
    assert f"difference: {custom['mae'] - baseline['mae']:+.2f}" in capsys.readouterr().out
    assert "decoder.hidden.kernel" in jaxcount.load(custom["runs"][0], allow_code=True).weights


def test_contest_example_scores_its_submission(cli, contest, tmp_path, capsys):
    contest_example.main([str(contest), "--out", str(tmp_path), "--steps=1"])
    _, score_b = map(float, re.findall(r"\d\.\d{3}", capsys.readouterr().out))
    assert score_b == pytest.approx(cli("evaluate", tmp_path / "run", contest)["score"], abs=2e-3)
    assert jaxcount.load(tmp_path / "run").manifest.training["init"] == str(tmp_path / "base")
