"""The target's rates, calibration, sweeps and weft-fit."""

import json
import os
import re
from pathlib import Path

import pytest
from support import BENCH, FIT, OPT, ROOT, RUN, run

RMSNORM = ROOT / "bench" / "rmsnorm.weft"
RMSNORM_BYTES = 2 * 32768 * 4096 * 2
RATES = {"dram_gb_per_s": 1000, "l2_gb_per_s": 5000, "warp_instructions_per_ns": 900}
COEFFICIENTS = ROOT / "include" / "weft" / "AutoSchedule" / "Coefficients.def"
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


def scores(*arguments: object) -> dict[str, list[float]]:
    """The error, ranking error, regret and worst regret of each line of weft-fit, in percent."""
    lines = re.findall(r"^(\S.*?) +((?:[-\d.]+% +){4})", run(FIT, *arguments).stdout, re.MULTILINE)
    return {name: [float(value) for value in values.replace("%", "").split()] for name, values in lines}


def test_record_resumes_and_weft_fit_reads_it() -> None:
    Path("other.weft").write_text(SMALL.replace("x + 1", "sum(x, 1)"))
    run(BENCH, "small.weft", "--record=s.jsonl", "--device=sim")
    run(BENCH, "small.weft", "other.weft", "--record=s.jsonl", "--device=sim")
    programs = [line for line in map(json.loads, Path("s.jsonl").read_text().splitlines()) if "name" in line]
    assert [line["name"] for line in programs] == ["small", "other"]
    tilings = sum(len(line["nanoseconds"]) for line in programs)
    assert tilings > 2
    assert f"2 programs, {tilings} tilings; skipped 0 programs and 0 stale" in run(FIT, "s.jsonl").stdout


def test_fit_recovers_a_coefficient_on_programs_that_it_has_not_seen() -> None:
    """The times are the model's own, but with launches that take 1.8 us and not 0.9 us."""
    lines = [{"card": "made up", "architecture": "sm_90", **RATES}]
    for rows in (256, 512, 1024, 2048, 4096, 8192, 16384, 32768):
        text, times = SMALL.replace("4, 64", f"{rows}, 64"), {}
        Path("p.weft").write_text(text)
        for candidate in range(4):
            report = run(OPT, "p.weft", "--emit=report", "--calibration=rates.json", f"--candidate={candidate}")
            name, micros = re.findall(r"(.*) \(.* ([\d.]+)us", json.loads(report.stdout)["kernels"][0]["choice"])[0]
            times[name] = round(1000 * (float(micros) + 0.9))
        lines.append({"name": f"rows{rows}", "program": text, "nanoseconds": times})
    Path("s.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    before = COEFFICIENTS.read_text()
    Path("new.def").write_text(before)
    found = scores("s.jsonl", "--write=new.def")
    assert found["refitted, held out"][0] < found["built in"][0] / 2
    after = Path("new.def").read_text()
    assert float(re.findall(r"LaunchTime, ([\d.]+)", after)[0]) > 1.2
    assert re.sub(r", [-\d.e]+\)", "", after) == re.sub(r", [-\d.e]+\)", "", before)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no program can be used"),
        ("{", "line 1"),
        ('{"name": "f"}', "first one with a 'card'"),
        (json.dumps({"card": "", "architecture": "sm_1", **RATES}), "sm_1"),
        (json.dumps({"card": "", "architecture": "sm_90", **RATES}) + '\n{"name": "f"}', "line 2: a program needs"),
    ],
)
def test_bad_sweeps_are_named(text: str, cause: str) -> None:
    Path("s.jsonl").write_text(text)
    assert cause in run(FIT, "s.jsonl", status=1).stderr


def test_files_with_a_byte_order_mark_and_crlf_read_the_same() -> None:
    run(BENCH, "small.weft", "--record=s.jsonl", "--device=sim")
    before = run(FIT, "s.jsonl").stdout, implied_bandwidth("--calibration=rates.json")
    for path in (Path("s.jsonl"), Path("rates.json")):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n") + b"\r\n")
    assert "small" not in run(BENCH, "small.weft", "--record=s.jsonl", "--device=sim").stdout
    assert (run(FIT, "s.jsonl").stdout, implied_bandwidth("--calibration=rates.json")) == before
