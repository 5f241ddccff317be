"""utils/test-gpu.sh, with stand-ins for the programs that need a GPU."""

import os
import shutil

import pytest
from support import ROOT, run

STAND_INS = {
    "build/bin/weft-run": '[ -z "$NO_GPU" ]',
    "build/bin/AllTests": 'echo "${TOOL:-plain} $GTEST_SHARD_INDEX/$GTEST_TOTAL_SHARDS" >>ran',
    "bin/python3": '[ "$1" = -c ] || echo "${TOOL:-plain} ${*:8}" >>ran',
    "bin/compute-sanitizer": 'export TOOL=$2; while [[ $1 == --* ]]; do shift 2; done; "$@"\n'
    '[ "$TOOL $GTEST_SHARD_INDEX" != "$FAULT" ]',
}


@pytest.fixture
def script(tmp_path):
    for name, text in STAND_INS.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"#!/usr/bin/env bash\n{text}\n")
        (tmp_path / name).chmod(0o755)
    shutil.copytree(ROOT / "utils", tmp_path / "utils")
    (tmp_path / "ran").touch()

    def call(*words, status=0, **variables):
        variables["PATH"] = f"{tmp_path / 'bin'}:{os.environ['PATH']}"
        done = run(tmp_path / "utils/test-gpu.sh", *words, status=status, env=os.environ | variables)
        return done.stdout, sorted((tmp_path / "ran").read_text().splitlines())

    return call


def test_every_piece_runs_once_in_every_way(script):
    ways = {
        "plain": "",
        "memcheck": " --sanitized",
        "racecheck": " --sanitized -m not half_matmul",
        "synccheck": " --sanitized -m not cluster_of_16",
    }
    unit = [f"{way} {shard}/20" for way in ways for shard in range(20)]
    pytorch = [f"{way} --shard {shard}/8{flag}" for way, flag in ways.items() for shard in range(8)]
    assert script()[1] == sorted(unit + pytorch)


def test_a_fault_is_named_and_the_rest_still_run(script):
    output, ran = script("unit", "racecheck", status=1, FAULT="racecheck 7")
    [failure] = [line for line in output.splitlines() if not line.startswith("passed")]
    assert failure.endswith("racecheck unit 7, see build/gpu-logs/racecheck-unit-7.log") and len(ran) == 20


def test_nothing_passes_without_a_gpu(script):
    assert script(status=1, NO_GPU="1") == ("", [])
