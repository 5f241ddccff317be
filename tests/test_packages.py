"""Builds against an installed Weft, outside the checkout and with the system's compiler.

tests/release-0.1 is what that release promised: never change it to make a later one pass.
"""

import os
import re
import shutil
import tarfile
from pathlib import Path

import pytest
from support import BUILD, ROOT, RUN, run

RELEASE = ROOT / "tests/release-0.1"
STRICT = ["-Wall", "-Wextra", "-pedantic", "-Werror"]


def flags(installed: Path) -> list[str]:
    environment = os.environ | {"PKG_CONFIG_PATH": str(installed / "lib/pkgconfig")}
    found = run("pkg-config", "--cflags", "--libs", "weft", env=environment).stdout.split()
    return [*found, f"-Wl,-rpath,{installed / 'lib'}"]


def test_the_readme_example_builds_with_find_package(installed: Path, tmp_path: Path) -> None:
    readme = (ROOT / "README.md").read_text()
    for language, name in (("cpp", "main.cpp"), ("cmake", "CMakeLists.txt")):
        (tmp_path / name).write_text(re.findall(f"```{language}\n(.*?)```", readme, re.DOTALL)[0])
    run("cmake", "-G", "Ninja", "-S", tmp_path, "-B", tmp_path / "build", f"-DCMAKE_PREFIX_PATH={installed}")
    run("cmake", "--build", tmp_path / "build")
    assert run(tmp_path / "build/app").stdout == "0.8485 2.2627\n"
    headers = run("ninja", "-C", tmp_path / "build", "-t", "deps").stdout
    assert "weft/Weft.h" in headers and not re.search(r"/llvm/|/cuda[^/]*\.h", headers)


@pytest.mark.parametrize(
    ("compiler", "source"),
    [(["cc", "-std=c11"], "client.c"), (["c++", "-std=c++17", "-fno-exceptions"], "client.cpp")],
    ids=["c", "c++"],
)
def test_the_clients_of_release_0_1_run(compiler: list[str], source: str, installed: Path, tmp_path: Path) -> None:
    run(*compiler, *STRICT, RELEASE / source, *flags(installed), "-o", tmp_path / "client")
    run(tmp_path / "client")


@pytest.mark.parametrize("path", sorted(RELEASE.glob("*.weft")), ids=lambda path: path.stem)
def test_the_programs_of_release_0_1_run(path: Path) -> None:
    run(RUN, path, "--dim", "N=6", "--check")


def test_the_library_exports_its_list_and_needs_no_toolkit() -> None:
    library = BUILD / "lib/libWeft.so"
    exported = run("nm", "-D", "--defined-only", "--format=just-symbols", library).stdout
    assert exported == (RELEASE / "symbols.txt").read_text()
    assert not re.search("LLVM|cuda|boost", "".join(re.findall("NEEDED.*", run("readelf", "-d", library).stdout)))


def test_the_library_works_beside_another_llvm() -> None:
    llvm = Path(shutil.which("clang++-22") or "").resolve().parent.parent / "lib"
    other = next(llvm.glob("libLLVM*.so*"))
    run(BUILD / "bin/example-lazy_host", env=os.environ | {"LD_PRELOAD": str(other), "WEFT_CACHE_DIR": ""})


def test_the_headers_take_the_current_dlpack(installed: Path) -> None:
    current = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "weft/cuda/include"
    if not current.exists() and "CI" not in os.environ:
        pytest.skip("a current DLPack is not installed")
    for compiler, source in (("cc", "client.c"), ("c++", "client.cpp")):
        used = run(
            compiler, *STRICT, "-H", "-fsyntax-only", "-I", current, "-I", installed / "include", RELEASE / source
        )
        assert f"{current}/dlpack/dlpack.h" in used.stderr


def test_the_archive_has_tools_that_run_and_the_notices(tmp_path: Path) -> None:
    run("cpack", "--config", BUILD / "CPackConfig.cmake", "-B", tmp_path)
    with tarfile.open(next(tmp_path.glob("Weft-*.tar.gz"))) as archive:
        archive.extractall(tmp_path / "unpacked", filter="data")
    [top] = (tmp_path / "unpacked").iterdir()
    run(top / "bin/weft-run", ROOT / "examples/rmsnorm.weft", "--check")
    assert f"{top}/bin/../lib/libWeft.so" in run("ldd", top / "bin/weft-run").stdout
    assert sorted(os.listdir(top / "share/doc/weft/notices")) == sorted(os.listdir(ROOT / "notices"))


def test_fetch_content_gives_the_library_alone(tmp_path: Path) -> None:
    """Configures only: a second build of everything would double the tests' time."""
    (tmp_path / "CMakeLists.txt").write_text(f"""
        cmake_minimum_required(VERSION 3.25)
        project(App CXX)
        include(FetchContent)
        FetchContent_Declare(Weft SOURCE_DIR "{ROOT}")
        FetchContent_MakeAvailable(Weft)
        add_executable(app "{RELEASE}/client.cpp")
        target_link_libraries(app PRIVATE Weft::Weft)""")
    run("cmake", "-G", "Ninja", "-S", tmp_path, "-B", tmp_path / "build")
    commands = run("ninja", "-C", tmp_path / "build", "-t", "commands").stdout
    assert "libWeft.so" in commands and "unittests" not in commands and "weft-bench" not in commands
    [own] = [line for line in commands.splitlines() if line.endswith("client.cpp")]
    assert "llvm" not in own.split(maxsplit=1)[1]
    run(own, cwd=tmp_path / "build", shell=True)
