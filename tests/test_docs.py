"""The commands, links and code in the docs work."""

import importlib
import re
import shlex
import shutil
import textwrap

import pytest

import hunter_env
from helpers import EXPERIMENTS, ROOT, replace_in
from tools import benchmark

PAGES = [ROOT / "README.md", ROOT / "results/README.md", *sorted((ROOT / "docs").rglob("*.md"))]
COMMANDS = sorted(
    {
        match
        for path in [*PAGES, *ROOT.glob("*.py")]
        for match in re.findall(
            r"python (\w+_(?:ppo|pretrain|dreamer|continuous))\.py([^`#&|;\n]*)", path.read_text().replace("\\\n", "")
        )
        if match[0] != "my_ppo"  # test_own_idea.py makes and runs that one
    }
)


@pytest.mark.parametrize(("name", "flags"), COMMANDS)
def test_every_command_parses(name, flags, monkeypatch):
    script, words = importlib.import_module(name), shlex.split(flags)
    monkeypatch.syspath_prepend(ROOT / "tools")
    needs_a_file = {"--eval-only", "--pretrained"} & set(words)
    args = script.read_flags(words, script.Args()) if needs_a_file else script.parse_args(words)
    if name == "focus_continuous":
        hunter_env.make_robot(args).close()  # it refuses a task, an object or a camera that does not exist
        return
    for env_id in filter(None, [args.env_id, *getattr(args, "eval_env_ids", ())]):
        assert hunter_env.count_actions(env_id) > 1


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_flags_and_python_examples(page):
    text, source = page.read_text(), "".join(path.read_text() for path in ROOT.glob("*.py"))
    options = (ROOT / "tools/benchmark.py").read_text().replace("dry-run", "dry_run")
    links = re.findall(r"\]\((?!http)([^)#]+)", text)
    assert [link for link in links if not (page.parent / link).exists()] == []
    flags = {flag.replace("-", "_") for flag in re.findall(r"`--(?:no-)?([a-z\d-]+)", text)} - {"help", "compile"}
    assert [flag for flag in flags if f"    {flag}: " not in source and f'"--{flag}"' not in options] == []
    for example in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(example, {})


@pytest.mark.slow
@pytest.mark.parametrize(
    "words", sorted({x for page in PAGES for x in re.findall(r"bash benchmark\.sh([^`#\n]*)", page.read_text())})
)
def test_every_benchmark_command_is_accepted(words):
    shutil.copy(ROOT / "ocarl_ppo.py", "my_ppo.py")
    replace_in("my_ppo.py", "    cat_coef:", "    mean_share: Share = 0.0\n    cat_coef:")
    assert benchmark.main(EXPERIMENTS, "--dry-run", *shlex.split(words), *["--seeds", "1"] * (" -- " not in words)) == 0


def test_the_readmes_equations_are_the_scripts():
    (excerpt,) = re.findall(r"```py\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    methods = textwrap.indent(excerpt, "    ").replace("\n\n\n", "\n\n")  # ruff spaces functions further apart
    assert "# Eq. 6" in methods and methods in (ROOT / "ocarl_ppo.py").read_text()
