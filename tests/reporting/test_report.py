import csv
import io
import re
from html.parser import HTMLParser

import numpy as np
import pytest

from h3dnet.datasets.dataset import read_ground_truth
from h3dnet.evaluation.metrics_file import write_evaluation
from h3dnet.evaluation.scores import Evaluation
from h3dnet.reporting.formats import encode_csv, to_latex, to_markdown, to_terminal
from h3dnet.reporting.heat_maps import HeatMapRenderer
from h3dnet.reporting.results import read_results
from h3dnet.reporting.tables import Table, build_summary_tables
from h3dnet.runs.records import write_record
from tests.shapes import DEMO_DIRECTORY

VERTEX_COUNT = len(read_ground_truth(DEMO_DIRECTORY).mesh.vertices)


def write_run(root, scene, views, face_mm=None, status="finished", method="fast", **settings):
    directory = root / str(len(list(root.iterdir())))
    settings = {"scene": str(scene), "views": views, "method": {"name": method}, "seed": 0} | settings
    write_record(directory / "run.json", status, {"command": "reconstruct", "settings": settings})
    if face_mm:
        scores = {"face_mm": face_mm, "head_mm": 2 * face_mm}
        write_evaluation(directory, Evaluation(scores, np.full(VERTEX_COUNT, face_mm)))


def test_summary_cell_has_mean_only_if_all_jobs_finished(tmp_path):
    for views, status in [("V16", "failed"), ("V4", "waiting"), ("V8", "running")]:
        write_run(tmp_path, "a", views, 0.1)
        write_run(tmp_path, "b", views, status=status)
    write_run(tmp_path, "a", "V3", 1.0)
    write_run(tmp_path, "a", "V3", 3.0, seed=1)
    write_run(tmp_path, "b", "V3", 5.0)
    write_run(tmp_path, "b", "V3", 7.0, seed=1)
    write_run(tmp_path, "a", "V3", 0.1, method="idr")
    errors, failures = build_summary_tables(read_results(tmp_path))
    assert errors.rows == [
        ["Method", "V3", "V4", "V8", "V16"],
        ["fast", "4.00 / 8.00", "1 of 2 missing", "1 of 2 unfinished", "1 of 2 failed"],
        ["idr", "1 of 2 missing", "not run", "not run", "not run"],
    ]
    assert len(failures.rows) == 5


def test_runs_with_different_settings_have_separate_rows(tmp_path):
    write_run(tmp_path, "a", "V3", 1.0, steps=10)
    write_run(tmp_path, "a", "V3", 2.0, steps=5)
    assert build_summary_tables(read_results(tmp_path))[0].rows[1:] == [
        ["fast steps=10", "1.00 / 2.00"],
        ["fast steps=5", "2.00 / 4.00"],
    ]


def test_report_rejects_directory_without_runs(cli, tmp_path):
    with pytest.raises(SystemExit, match="contains no runs"):
        cli("report", f"runs={tmp_path}")


def test_every_table_format_escapes_cell_text():
    table = Table("T", [["Scene"], ["=1+1|a_b\n\\input{x} 50% \x1b[2J"]])
    assert list(csv.reader(io.StringIO(encode_csv(table).decode("utf-8-sig"))))[1] == ["'=1+1|a_b \\input{x} 50%  [2J"]
    assert r"=1+1\textbar{}a\_b \textbackslash{}input\{x\} 50\%  {[}2J \\" in to_latex(table)
    assert to_markdown(table).splitlines()[-1] == r"| =1+1\|a\_b \\input{x} 50%  \[2J |"
    assert "\x1b" not in to_terminal(table)


def test_report_page_embeds_images_and_lists_every_job(cli, tmp_path):
    name = "<script>$x^$</script>"
    write_run(tmp_path, DEMO_DIRECTORY, "V3", 0.5, method=name)
    write_run(tmp_path, DEMO_DIRECTORY, "V8", status="failed", method=name)
    for _ in range(2):  # The second report overwrites the first.
        assert cli("report", f"runs={tmp_path}") == f"Report: {tmp_path}/report/report.html"
    page, tags = (tmp_path / "report/report.html").read_text(), []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.feed(page)
    assert "script" not in dict(tags)
    sources = [attributes["src"] for tag, attributes in tags if tag == "img"]
    assert [re.match("data:image/(png|jpeg)", source)[1] for source in sources] == ["png", "png", "jpeg"]
    assert "V8, seed 0: failed" in page


def test_report_does_not_overwrite_user_file(cli, tmp_path):
    write_run(tmp_path, DEMO_DIRECTORY, "V3", 0.5)
    (tmp_path / "report.md").write_text("user content")
    with pytest.raises(SystemExit, match=r"did not write.*report\.md"):
        cli("report", f"runs={tmp_path}", f"out={tmp_path}")


def test_heat_maps_use_fixed_colour_scale():
    renderer = HeatMapRenderer(DEMO_DIRECTORY, scale_mm=3)
    at_zero, at_max, above_max = (renderer.draw_heat_map(np.full(VERTEX_COUNT, mm)) for mm in (0.0, 3.0, 30.0))
    assert np.array_equal(at_max, above_max)
    assert at_zero[100, 100, 1] < at_max[100, 100, 1] / 4


def test_run_with_additional_loss_has_separate_row(tmp_path):
    for face_mm, losses in ((1.0, {}), (2.0, {"symmetry": {"_target_": "mine.Symmetry"}})):
        settings = {"scene": "a", "views": "V3", "method": {"_target_": "Fast", "name": "fast", "losses": losses}}
        write_record(tmp_path / f"{face_mm}/run.json", "finished", {"command": "reconstruct", "settings": settings})
        write_evaluation(tmp_path / str(face_mm), Evaluation({"face_mm": face_mm}, np.zeros(1)))
    assert [row[0] for row in build_summary_tables(read_results(tmp_path))[0].rows[1:]] == [
        "fast",
        "fast losses.symmetry=Symmetry",
    ]


@pytest.mark.parametrize("separator", [",", ";"])
@pytest.mark.parametrize("name", ["a;=1+1;", 'a;"=1+1";', "a; @x,+1", "José", "क्\u200dष"])
def test_csv_escapes_formulas_for_both_list_separators(name, separator):
    content = encode_csv(Table("", [[name, name, "0.5"]]))
    assert content.startswith(b"\xef\xbb\xbf")
    (cells,) = csv.reader([content.decode("utf-8-sig")], delimiter=separator)
    assert cells[0].startswith(name)
    assert not any(cell.lstrip(' "').startswith(("=", "+", "-", "@")) for cell in cells)


@pytest.mark.parametrize("name", ["run.json", "metrics.json"])
def test_report_lists_corrupt_run_and_includes_valid_runs(cli, tmp_path, name):
    for views in ("V3", "V8"):
        write_run(tmp_path, "a", views, 0.5)
    (tmp_path / "0" / name).write_text("{")
    with pytest.raises(SystemExit, match=r"Not every item finished \(0\)"):
        cli("report", f"runs={tmp_path}")
    text = (tmp_path / "report/report.md").read_text()
    assert "0.50 / 1.00" in text
    assert f"| 0 | {name} cannot be read" in text
