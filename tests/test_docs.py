"""The tutorial runs as written, and the reference names every setting, method and public object."""

import re
import shlex
from pathlib import Path
from typing import get_args

import earwitness as ew
from earwitness.backend.back_end import Method
from earwitness.model.recipe import recipe_names

DOCS = Path(__file__).parents[1] / "docs"


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text(encoding="utf-8"), re.DOTALL)


def test_the_demo_and_the_tutorial(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    printed = {}
    for line in "".join(blocks("tutorial.md", "sh")).splitlines():
        program, *arguments = shlex.split(line)
        if program == "cd":
            monkeypatch.chdir(*arguments)
        else:
            status, printed[arguments[0]], err = run(*arguments)
            assert status in ((0, 1, 3) if arguments[0] in ("compare", "verify", "identify") else (0,)), err
    assert "simulated" in printed["demo"]
    assert "simulated" in Path("report.html").read_text(encoding="utf-8")
    assert "accept: the same voice" in printed["demo"] and "reject: likely synthetic" in printed["demo"]
    assert printed["identify"].startswith("ada\n")
    rates = [float(line.split()[3].rstrip("%")) for line in printed["demo"].splitlines() if " s tests" in line]
    assert rates[0] > rates[1] > rates[2] < 10

    names = {}
    exec("\n".join(blocks("tutorial.md", "python")), names)
    assert ew.evaluate(names["scores"]).eer < 0.2


def test_the_reference_is_complete(tmp_path):
    recipes, commands = ((DOCS / page).read_text(encoding="utf-8") for page in ("recipes.md", "commands.md"))
    groups = [group for group in ew.Recipe().model_dump().values() if isinstance(group, dict)]
    assert not [key for group in groups for key in group if f"`{key}`" not in recipes]
    assert not [method for method in get_args(Method.__value__) if f"`{method}`" not in commands]
    assert not [name for name in recipe_names() if f"`{name}`" not in recipes and not name.startswith("saeidi-alku-")]
    (tmp_path / "own.toml").write_text(blocks("recipes.md", "toml")[0])
    assert ew.load_recipe(tmp_path / "own.toml").features.sample_rate == 8000


def test_the_api_reference_has_every_export_and_what_the_tutorial_imports():
    pages = "".join(page.read_text(encoding="utf-8") for page in (DOCS / "api").glob("*.md"))
    imports = re.findall(r"^from (earwitness\S*) import (.+)$", "".join(blocks("tutorial.md", "python")), re.MULTILINE)
    public = {f"earwitness.{name}" for name in ew.__all__ if not name.startswith("_")}
    public |= {f"{module}.{name}" for module, names in imports for name in names.split(", ")}
    assert imports and not public - set(re.findall(r"^::: (\S+)$", pages, re.MULTILINE))
