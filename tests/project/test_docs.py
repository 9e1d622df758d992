"""The manual's examples run, and its tables keep up with the registry."""

import re
import shutil
import warnings

import numpy as np
import pytest
from helpers import RECORDED, ROOT, RULES, python

import updaters as up

PAGES = [ROOT / "README.md", ROOT / "state" / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
ONE_RANK = {
    "RANK": "0",
    "WORLD_SIZE": "1",
    "MASTER_ADDR": "127.0.0.1",
    "MASTER_PORT": "0",
    "GLOO_SOCKET_IFNAME": "lo",
}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.M)
    return [re.sub(r"[^\w -]", "", x).replace(" ", "-").lower() for x in headings]


def commands(page):
    return [line.split()[2:] for line in "".join(blocks(page, "console")).splitlines()]


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.stem)
def test_a_pages_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)", page.read_text(encoding="utf-8")):
        assert (target := page.parent / file if file else page).exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_a_pages_examples_run(page, tmp_path, run):
    for config in blocks(page, "json"):
        up.TrainingConfig.parse(config)
        (tmp_path / "config.json").write_text(config)
    if script := "\n".join(blocks(page, "python")):
        for extra in ("torch", "optax", "safetensors", "transformers", "lightning"):
            if extra in script:
                pytest.importorskip(extra)
        shutil.copytree(ROOT / "config", tmp_path / "config")
        shutil.copy(RECORDED / "dl4j-runs" / "mlp_float32.zip", tmp_path / "model.zip")
        python("-W", "error::UserWarning:__main__", "-c", script, cwd=tmp_path, env=ONE_RANK)
        for arguments in commands(page):
            run(*arguments)


def test_the_walk_through_shows_the_recipe_that_it_names():
    shown = up.TrainingConfig.parse(blocks(ROOT / "docs" / "start.md", "json")[0])
    assert shown == up.TrainingConfig.load(ROOT / "config" / "adamw.json")


def test_the_readme_counts_the_rules_and_schedules():
    counts = f"{len(RULES)} rules and {len(up.Schedule.registered())} schedules"
    assert counts in (ROOT / "README.md").read_text(encoding="utf-8")


def test_the_readmes_figures_are_the_benchmarks():
    readme, tables = (
        (ROOT / x).read_text(encoding="utf-8") for x in ("README.md", "docs/performance.md")
    )
    for row, unit in {
        "10,000 in 6 | clipped": "times as fast as",
        "50,000,000 in 48 | clipped": "times on 50 million",
        "50,000,000 in 48 | checked for NaN": "times as fast on",
        'The same, no clip and `"release"`': "bytes per weight",
    }.items():
        first = next(x for x in tables.splitlines() if x.startswith(f"| {row} |"))
        assert f"{float(first.split('|')[-2]):.1f} {unit}" in readme


def test_the_formats_own_reader_reads_a_checkpoint(path):
    exec(blocks(ROOT / "state" / "README.md", "python")[0], scope := {})
    params = {"a": np.arange(24.0).reshape(2, 3, 4).transpose(1, 2, 0), "b": np.array(7.0)}
    up.Optimizer(up.Adam(), params).save(path)
    np.testing.assert_equal(dict(scope["read_parameters"](path)), params)


def test_the_table_of_rules_has_each_rules_slots_and_rate():
    rows = re.findall(
        r"^\| `(\w+)` \| `?([\w ]+)`? \| [^|]+ \| (\S+) \|",
        (ROOT / "docs" / "rules.md").read_text(encoding="utf-8"),
        re.M,
    )
    listed = {name: (slots, rate if rate == "none" else float(rate)) for name, slots, rate in rows}
    assert listed == {
        name: (
            " ".join(rule().slot_shapes((2, 2))) or "none",
            getattr(rule(), "learning_rate", "none"),
        )
        for name, rule in RULES.items()
    }


def test_every_public_name_is_in_the_manual():
    manual = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    assert [name for name in up.__all__ if not re.search(rf"\b{name}\b", manual)] == []


def test_the_examples_pass_mypy(tmp_path):
    for extra in ("torch", "optax", "safetensors", "mypy"):
        pytest.importorskip(extra)
    # As a user's unannotated script is checked. The project's own settings keep its cache valid.
    lenient = "# mypy: allow-untyped-defs, allow-untyped-calls, no-check-untyped-defs\n"
    for number, page in enumerate(PAGES):
        (tmp_path / f"page{number}_{page.stem.replace('-', '_')}.py").write_text(
            lenient + "\n".join(blocks(page, "python"))
        )
    python("-m", "mypy", "updaters", *tmp_path.iterdir())


def test_the_commands_in_the_manual_run(run, tmp_path):
    for extra in ("matplotlib", "safetensors"):
        pytest.importorskip(extra)
    shutil.copy(RECORDED / "dl4j-runs" / "mlp_float32.zip", tmp_path / "model.zip")
    for name, last in (("a", 160), ("b", 1.1)):
        opt = up.Optimizer(up.Adam(), {"bn.weight": np.ones(2)})
        store = up.Checkpoints(f"runs/{name}")
        for opt.iteration, opt.params["bn.weight"] in ((10, 1.02), (20, last)):
            store.save(opt, metrics={"loss": last / opt.iteration})
    page = ROOT / "docs" / "command.md"
    with warnings.catch_warnings(action="default"):
        shown = [run(*arguments) for arguments in commands(page)]
    assert shown[0].startswith(blocks(page, "text")[0])
