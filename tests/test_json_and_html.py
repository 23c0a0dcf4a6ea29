"""JSON decoding and the content security policy of HTML pages."""

import pytest

from h3dnet.io.pages import format_html_page
from h3dnet.runs.files import read_json


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_read_json_detects_encoding(tmp_path, encoding):
    path = tmp_path / "names.json"
    path.write_text('{"name": "Zoë"}', encoding=encoding)
    assert read_json(path, "names") == {"name": "Zoë"}


def test_default_page_policy_blocks_scripts():
    text = format_html_page("report", [])
    assert "default-src 'none'" in text
    assert "script-src" not in text
