"""The target's rates, calibration, sweeps and weft-fit."""

import json
import os
import re
from pathlib import Path

import pytest
from support import BENCH, OPT, ROOT, RUN, run

RMSNORM = ROOT / "bench" / "rmsnorm.weft"
RMSNORM_BYTES = 2 * 32768 * 4096 * 2
RATES = {"dram_gb_per_s": 1000, "l2_gb_per_s": 5000, "warp_instructions_per_ns": 900}
SMALL = "func small(x: f32[4, 64]) {\n  return x + 1\n}\n"


@pytest.fixture(autouse=True)
def folder(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.chdir(tmp_path)
    Path("small.weft").write_text(SMALL)
    Path("rates.json").write_text(json.dumps(RATES))


def implied_bandwidth(*options: str, **variables: str) -> float:
    """The GB/s at which the cost model expects rmsnorm to run."""
    report = json.loads(run(OPT, RMSNORM, "--emit=report", *options, env=os.environ | variables).stdout)
    return RMSNORM_BYTES / float(re.findall(r"([\d.]+)us", report["kernels"][0]["choice"])[0]) / 1e3


@pytest.mark.parametrize(("architecture", "peak"), [("sm_80", 2039), ("sm_89", 300), ("sm_90", 4814), ("sm_120", 1792)])
def test_each_card_is_priced_at_its_own_bandwidth(architecture: str, peak: int) -> None:
    assert 0.7 * peak < implied_bandwidth("--arch", architecture) < peak


def test_calibration_replaces_the_rates() -> None:
    assert 800 < implied_bandwidth("--calibration", "rates.json") < 1000
    assert 800 < implied_bandwidth(WEFT_CALIBRATION="rates.json") < 1000
    assert 800 < implied_bandwidth("--calibration", "rates.json", WEFT_CALIBRATION="missing.json") < 1000


@pytest.mark.parametrize("changed", RATES)
def test_each_rate_is_part_of_the_cache_key(changed: str, tmp_path: Path) -> None:
    def compiles() -> bool:
        variables = os.environ | {"WEFT_CACHE_DIR": str(tmp_path / "cache"), "WEFT_DEBUG": "1"}
        return "compiled" in run(RUN, "small.weft", "--device=sim", "--calibration=rates.json", env=variables).stderr

    assert compiles()
    assert not compiles()
    Path("rates.json").write_text(json.dumps(RATES | {changed: 77}))
    assert compiles()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "not JSON"),
        ("{", "not JSON"),
        ("[" * 1000, "not JSON"),
        ("[" * 100_000, "at most 1 KB"),
        ("[]", "'dram_gb_per_s' must be"),
        (json.dumps({"dram_gb_per_s": 1}), "'l2_gb_per_s' must be"),
        *((json.dumps(RATES | {"dram_gb_per_s": bad}), "'dram_gb_per_s' must be") for bad in (0, -1, 1e30, 1.5, "9")),
    ],
    ids=lambda value: value[:30],
)
def test_bad_calibration_is_named(text: str, cause: str) -> None:
    Path("rates.json").write_text(text)
    for tool in (OPT, RUN, BENCH):
        message = run(tool, "small.weft", "--calibration", "rates.json", status=1).stderr
        assert "cannot use the calibration 'rates.json'" in message and cause in message


def test_calibration_must_be_a_file() -> None:
    assert "No such file" in run(OPT, "small.weft", status=1, env=os.environ | {"WEFT_CALIBRATION": "none"}).stderr
    assert "not a file" in run(OPT, "small.weft", "--calibration", ".", status=1).stderr


def test_calibrate_writes_what_the_tools_read() -> None:
    assert RATES.keys() < json.loads(run(BENCH, "--calibrate", "--device=sim").stdout).keys()
    run(BENCH, "--calibrate=measured.json", "--device=sim")
    measured = json.loads(Path("measured.json").read_text())["dram_gb_per_s"]
    assert implied_bandwidth("--calibration=measured.json") < measured
    assert "--calibrate=FILE" in run(BENCH, "--calibrate", "measured.json", status=2).stderr
