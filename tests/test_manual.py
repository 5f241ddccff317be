"""Runs the examples of README.md and docs/."""

import math
import re
import shlex
from pathlib import Path

import pytest
from support import BUILD, OPT, ROOT, RUN, run

PAGES = [ROOT / "README.md", ROOT / "examples/llama/README.md", *sorted(ROOT.glob("docs/*.md"))]
PROGRAMS = {
    f"{page.stem}-{index}": text
    for page in PAGES
    for index, text in enumerate(re.findall("```weft\n(.*?)```", page.read_text(), re.DOTALL))
}


@pytest.mark.parametrize("text", PROGRAMS.values(), ids=list(PROGRAMS))
def test_program_matches_the_interpreter(text: str, tmp_path: Path) -> None:
    path = tmp_path / "example.weft"
    path.write_text(text)
    header = re.findall(r"^func \w+\((.*?)\) \{", run(OPT, path, "--emit=graph").stdout, re.DOTALL | re.MULTILINE)[0]
    shapes = re.findall(r"\[(.*?)\]", header)
    symbols = {*re.findall(r"[A-Za-z_]\w*(?![\w(])", " ".join(shapes)), *re.findall(r"(\w+): size", header)}
    is_large = any(math.prod(map(int, re.findall(r"\b\d+", shape))) > 100_000 for shape in shapes)
    run(RUN, path, "--device=sim", "--check", *(f"--dim={name}={1 if is_large else 64}" for name in symbols))


@pytest.mark.parametrize("page", [p for p in PAGES if "\nbuild/bin/weft-" in p.read_text()], ids=lambda page: page.stem)
def test_commands_of_the_tools_work(page: Path, tmp_path: Path) -> None:
    """weft-bench needs a GPU for most, so there only the arguments are checked."""
    for folder in ("bench", "examples"):
        (tmp_path / folder).symlink_to(ROOT / folder)
    for line in re.findall(r"^build/bin/(weft-[^|>\n]*)", page.read_text(), re.MULTILINE):
        tool, *arguments = shlex.split(line, comments=True)
        run(BUILD / "bin" / tool, *arguments, *["--benchmark_list_tests"] * (tool == "weft-bench"), cwd=tmp_path)


def test_the_lit_example_passes_and_can_fail(tmp_path: Path) -> None:
    page = (ROOT / "docs/tools.md").read_text()
    [config], [test] = (re.findall(f"```{language}\n(.*?)```", page, re.DOTALL) for language in ("python", "weft"))
    tools = dict(re.findall(r"^WEFT_(LIT|FILECHECK):\w+=(.*)", (BUILD / "CMakeCache.txt").read_text(), re.MULTILINE))
    (tmp_path / "lit.cfg.py").write_text(config)
    for text, status in ((test, 0), (test.replace("inline_most()", "disable(vectorize)"), 1)):
        (tmp_path / "scale.weft").write_text(text)
        run(tools["LIT"], "--path", BUILD / "bin", "--path", Path(tools["FILECHECK"]).parent, tmp_path, status=status)


def test_the_listings_are_what_weft_opt_prints() -> None:
    page = re.sub(r"weft_map_\w+", "weft_map", (ROOT / "docs/tools.md").read_text())
    [program] = re.findall("```weft\n(.*?)```", page, re.DOTALL)
    for stage in ("loops", "plan"):
        assert re.sub(r"weft_map_\w+", "weft_map", run(OPT, "-", f"--emit={stage}", input=program).stdout) in page


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page: Path) -> None:
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    assert [link for link in re.findall(r"\]\((?!http|#)([^)#]+)", prose) if not (page.parent / link).exists()] == []
