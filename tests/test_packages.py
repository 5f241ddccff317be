"""Builds against an installed Weft, outside the checkout and with the system's compiler.

tests/release-0.1 is what that release promised: never change it to make a later one pass.
"""

import os
import re
import shutil
import sys
import tarfile
from pathlib import Path

import onnx.parser
import pytest
import tomllib
from support import BUILD, ROOT, RUN, run

RELEASE = ROOT / "tests/release-0.1"
STRICT = ["-Wall", "-Wextra", "-pedantic", "-Werror"]
PREFIXES = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "weft"
# Ubuntu 22.04's C and C++ run times, with the newest version of each family of symbols.
RUN_TIMES = {"ld-linux-x86-64.so.2", "libc.so.6", "libm.so.6", "libgcc_s.so.1", "libstdc++.so.6"}
NEWEST = {"GLIBC": (2, 35), "GLIBCXX": (3, 4, 30), "CXXABI": (1, 3, 13), "GCC": (12, 0, 0)}
BACKEND = """
import torch, weft
x = torch.randn(4, 8)
torch.testing.assert_close(torch.compile(lambda x: x.softmax(-1), backend="weft")(x), x.softmax(-1))
print(weft.__file__)
"""
needs_provider = pytest.mark.skipif(not (BUILD / "lib/libWeftONNX.so").exists(), reason="the provider is not built")


def example(page: str, language: str) -> str:
    return re.findall(f"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)[0]


def assert_travels(folder: Path) -> None:
    """Everything but weft-bench, which may need Google Benchmark's library, loads with the run times alone."""
    binaries = [*folder.rglob("*.so"), *folder.glob("bin/weft-[or]*")]
    assert binaries
    for path in binaries:
        text = run("readelf", "--dynamic", "--version-info", "--wide", path).stdout
        assert set(re.findall(r"\(NEEDED\).*\[(.*)\]", text)) <= RUN_TIMES | {"libWeft.so"}, path
        assert all(entry.startswith("$ORIGIN") for entry in re.findall(r"R(?:UN)?PATH\).*\[(.*)\]", text)), path
        versions = re.findall(r"Name: (\S+)  Flags", text)
        assert versions
        for family, _, version in (name.partition("_") for name in versions):
            assert tuple(map(int, version.split("."))) <= NEWEST[family], f"{path} needs {family}_{version}"


def assert_the_python_examples_run(site: Path, tmp_path: Path) -> None:
    environment = os.environ | {"PYTHONPATH": str(site), "WEFT_SIMULATE": "1", "WEFT_DEBUG": "1", "WEFT_CACHE_DIR": ""}
    done = run(sys.executable, "-c", BACKEND, cwd=tmp_path, env=environment)
    assert done.stdout == f"{site}/weft/__init__.py\n" and "compiled" in done.stderr
    library = site / "weft/libWeftONNX.so"
    done = run(sys.executable, "-c", example("docs/onnx.md", "python"), library, cwd=tmp_path, env=environment)
    assert done.stdout == "8.0\n" and "compiled" in done.stderr
    assert f"{site}/weft/libWeft.so" in run("ldd", library).stdout


def flags(installed: Path) -> list[str]:
    environment = os.environ | {"PKG_CONFIG_PATH": str(installed / "lib/pkgconfig")}
    found = run("pkg-config", "--cflags", "--libs", "weft", env=environment).stdout.split()
    return [*found, f"-Wl,-rpath,{installed / 'lib'}"]


def test_the_readme_example_builds_with_find_package(installed: Path, tmp_path: Path) -> None:
    for language, name in (("cpp", "main.cpp"), ("cmake", "CMakeLists.txt")):
        (tmp_path / name).write_text(example("README.md", language))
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
    current = PREFIXES / "cuda/include"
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
    assert_travels(top)


@needs_provider
def test_the_installed_provider_runs_the_cpp_example(installed: Path, tmp_path: Path) -> None:
    runtime = PREFIXES / "onnxruntime"
    (tmp_path / "main.cpp").write_text(example("docs/onnx.md", "cpp"))
    libraries = [f"-L{runtime}/lib", f"-Wl,-rpath,{runtime}/lib", "-lonnxruntime"]
    headers = f"-I{runtime}/include/onnxruntime/core/session"
    run("c++", "-std=c++17", headers, "main.cpp", *libraries, "-o", "app", cwd=tmp_path)
    text = '<ir_version: 9, opset_import: ["": 18]> g (float[N, 2] x) => (float[N, 2] y) { y = LpNormalization(x) }'
    onnx.save(onnx.parser.parse_model(text), tmp_path / "model.onnx")
    environment = os.environ | {"WEFT_SIMULATE": "1"}
    done = run(tmp_path / "app", installed / "lib/libWeftONNX.so", tmp_path / "model.onnx", env=environment)
    assert done.stdout == "0.6000 0.8000\n"


@needs_provider
def test_what_goes_into_a_wheel_travels_and_runs_the_examples(tmp_path: Path) -> None:
    """Lays this build out as the wheel does, since pip would build everything again."""
    site = tmp_path / "site"
    shutil.copytree(ROOT / "python/weft", site / "weft")
    run("cmake", "--install", BUILD, "--prefix", site, "--component", "python")
    (site / "weft-0.dist-info").mkdir()
    (site / "weft-0.dist-info/METADATA").write_text("Name: weft\n")
    backends = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]["torch_dynamo_backends"]
    (site / "weft-0.dist-info/entry_points.txt").write_text(f"[torch_dynamo_backends]\nweft = {backends['weft']}\n")
    assert_travels(site)
    assert_the_python_examples_run(site, tmp_path)


@pytest.mark.skipif("WEFT_TEST_GIT" not in os.environ, reason="builds everything twice more; set WEFT_TEST_GIT")
class TestFromAGitURL:
    """These see the checkout's last commit."""

    def test_pip_installs_the_backend_and_the_provider(self, tmp_path: Path) -> None:
        pip = [sys.executable, "-m", "pip", "install", "--no-build-isolation", "--no-deps", "-Cbuild-dir=build"]
        run(*pip, "--target", tmp_path / "site", f"git+file://{ROOT}", timeout=None)
        assert_travels(tmp_path / "site")
        assert_the_python_examples_run(tmp_path / "site", tmp_path)

    def test_fetch_content_builds_the_readme_example(self, tmp_path: Path) -> None:
        commit = run("git", "-C", ROOT, "rev-parse", "HEAD").stdout.strip()
        fetch = f'include(FetchContent)\nFetchContent_Declare(Weft GIT_REPOSITORY "file://{ROOT}" GIT_TAG {commit})'
        project = example("README.md", "cmake")
        project = project.replace("find_package(Weft REQUIRED)", f"{fetch}\nFetchContent_MakeAvailable(Weft)")
        (tmp_path / "CMakeLists.txt").write_text(project)
        (tmp_path / "main.cpp").write_text(example("README.md", "cpp"))
        run("cmake", "-G", "Ninja", "-S", tmp_path, "-B", tmp_path / "build")
        run("cmake", "--build", tmp_path / "build", timeout=None)
        assert run(tmp_path / "build/app").stdout == "0.8485 2.2627\n"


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
