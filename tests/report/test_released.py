"""Run folders that a released kengine wrote."""

import tarfile

import pyarrow.parquet as pq
import pytest
from pages import ROOT, best_rows, choose, is_shown, name_of, ranked, shown_rows, write_report

STORED = ROOT / "tests/fixtures/stored"


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    return extracted(STORED / "v1.tar.gz", tmp_path_factory.mktemp("released"))


def extracted(path, folder):
    with tarfile.open(path) as archive:
        archive.extractall(folder, filter="data")
    return folder


def table(folder, name):
    return pq.read_table(folder / f"{name}.parquet").to_pylist()


@pytest.mark.parametrize("archive", sorted(STORED.glob("*.tar.gz")), ids=lambda path: path.name)
def test_every_stored_folder_is_drawn(show, archive, tmp_path):
    records = list(extracted(archive, tmp_path).glob("*/run.json"))
    assert len(records) > 1
    for record in records:
        assert show(write_report(record.parent)).locator("section").count() > 1, record


def test_a_sweep_has_its_rankings_and_tokens_by_label(show, released):
    folder = released / "sweep"
    page = show(write_report(folder))
    choose(page, Items="domain = sea")
    cells = ranked(
        best_rows([row | {"method": "exact"} for row in table(folder, "cells_by_label") if row["value"] == "sea"])
    )
    for row, cell in zip(shown_rows(page.locator(".strongest")), cells[:10], strict=True):
        assert row["Expert"] == name_of(cell) and is_shown(row["KL"], cell["kl"])
    assert sorted(row["Item"] for row in shown_rows(page.locator(".peaks"))) == ["0 a", "2 c"]


def test_a_score_has_its_text_and_its_costliest_token(show, released):
    page, tokens = show(write_report(released / "score"), "#cost=kl"), table(released / "score", "tokens")
    assert page.locator(".text p").first.text_content() == "the river runs to the sea"
    assert is_shown(shown_rows(page.locator(".costliest"))[0]["KL"], max(token["kl"] for token in tokens))
