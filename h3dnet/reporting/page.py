"""The report as a self-contained HTML page."""

from collections.abc import Iterator, Sequence
from html import escape
from pathlib import Path

import imageio.v3 as iio
import numpy as np
from matplotlib.colors import to_hex

from h3dnet.errors import InputError
from h3dnet.evaluation.metrics_file import read_distances
from h3dnet.io.pages import format_html_page, format_image_tag
from h3dnet.reporting.formats import to_html
from h3dnet.reporting.heat_maps import COLOUR_MAP, HeatMapRenderer
from h3dnet.reporting.results import Result, get_scene_names, group_results
from h3dnet.reporting.tables import Table
from h3dnet.runs.privacy import strip_directories


def make_page(results: Sequence[Result], tables: Sequence[Table], plots: dict[str, bytes], scale_mm: float) -> str:
    gradient = ",".join(to_hex(colour) for colour in COLOUR_MAP(np.linspace(0, 1, 16)))
    sections = [
        *map(to_html, tables),
        "<h2>Plots</h2>",
        *(format_image_tag(png, "png", name) for name, png in plots.items()),
        "<h2>Distance from each scan to the mesh</h2>",
        f'<p class="scale">0<span style="background: linear-gradient(to right,{gradient})"></span>',
        f"{scale_mm:g} mm or more</p>",
    ]
    groups = group_results(results, "scene")
    for scene, name in get_scene_names(results).items():
        sections += [f"<h3>{escape(name)}</h3>", *_format_heat_maps(scene, groups[scene], scale_mm)]
    return format_html_page("h3dnet report", sections)


def _format_heat_maps(scene: Path, results: Sequence[Result], scale_mm: float) -> Iterator[str]:
    try:
        renderer = HeatMapRenderer(scene, scale_mm)
    except InputError as error:
        yield f"<p>No heat maps: {escape(strip_directories(str(error), [scene]))}</p>"
        return
    for result in results:
        label = f"{result.method}, {result.views}, seed {result.seed}"
        image_html, caption = "", result.status
        if result.directory and "face_mm" in result.values:
            try:
                heat_map = renderer.draw_heat_map(read_distances(result.directory))
                jpeg = iio.imwrite("<bytes>", heat_map, extension=".jpg", quality=90)
                image_html, caption = format_image_tag(jpeg, "jpeg", label), f"face {result.values['face_mm']:.2f} mm"
            except InputError as error:
                caption = strip_directories(str(error))
        yield f"<figure>{image_html}<figcaption>{escape(label)}: {escape(caption)}</figcaption></figure>"
