"""The docs name only keys, files and sections that exist."""

import re

import pytest
from support import ROOT

from tango_fast.config.foreign_keys import FOREIGN_KEYS
from tango_fast.config.load import KEY_TYPES, load_config
from tango_fast.config.schema import VERSION
from tango_fast.errors import InputError

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
TABLES = "|".join({key.split(".")[0] for key in KEY_TYPES})
FILE_ENDINGS = ("py", "json", "jsonl", "toml", "txt", "parquet", "html", "md")


def migration_rows():
    """Each row's cells but its note, as the names in them."""
    lines = (ROOT / "docs/migrating.md").read_text().splitlines()
    rows = [line.split("|")[1:-2] for line in lines if line.startswith("| `")]
    return [[re.findall(r"`([\w.]+)`", cell) for cell in row] for row in rows]


def test_the_page_for_other_trainers_users_is_the_table_that_errors_use():
    documented = {ours: [name for cell in theirs for name in cell] for (ours,), *theirs in migration_rows()}
    assert documented == FOREIGN_KEYS and documented.keys() <= KEY_TYPES.keys()


def test_trl_has_the_keys_that_the_page_gives_it():
    from trl import GRPOConfig

    named = {name for row in migration_rows() if len(row) == 3 for name in row[2]}
    assert len(named) > 20 and named <= GRPOConfig.__dataclass_fields__.keys()


def test_each_of_their_keys_is_refused_with_the_name_of_ours():
    cases = [(theirs, ours) for ours, names in FOREIGN_KEYS.items() for theirs in names]
    cases += [("actor_rollout_ref.actor.optim.lr", "generator.lr"), ("+trainer.save_freq", "checkpoint.every")]
    for theirs, ours in cases:
        with pytest.raises(InputError, match=f"here it is {ours};"):
            load_config("tiny", [f"{theirs}=1"])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_key_and_source_file_on_a_page_exists(page):
    text = page.read_text()
    keys = set(re.findall(rf"(?<![\w./-])(?:{TABLES})\.[a-z_0-9]+(?![\w(/-])", text))
    keys = {key for key in keys if key.split(".")[1] not in FILE_ENDINGS}
    if page.name != "migrating.md":
        assert keys <= KEY_TYPES.keys()
    for name in re.findall(r"`((?:\w+/)+\w+\.py)`", text):
        assert any((folder / name).exists() for folder in (ROOT, ROOT / "tango_fast", ROOT / "tests")), name


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for target, section in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if section:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
            assert section in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], target


def test_the_citation_has_this_version():
    assert f"\nversion: {VERSION}\n" in (ROOT / "CITATION.cff").read_text()
