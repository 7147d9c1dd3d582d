import pytest

from experiments.result_pages import PAGES, get_page_path, render_page


@pytest.mark.parametrize("name", PAGES)
def test_records_reproduce_docs_page(name):
    assert render_page(name) == get_page_path(name).read_text(encoding="utf-8")
