from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

import h3dnet
from h3dnet.fitting.schedule import Stage, build_schedule
from h3dnet.runs.resources import get_resource_path


@given(st.lists(st.integers(1, 50), min_size=1, max_size=8), st.integers(1, 500))
def test_rescaled_schedule_preserves_stage_proportions(lengths, steps):
    scheduled = build_schedule({str(index): Stage(length) for index, length in enumerate(lengths)}, steps)
    counts = Counter(step.stage for step in scheduled)
    assert len(scheduled) == steps
    assert sum(step.is_last for step in scheduled) == len(counts)
    assert all(abs(counts[str(index)] - steps * length / sum(lengths)) < 1 for index, length in enumerate(lengths))


def test_full_size_uses_published_schedule():
    assert h3dnet.load_method("idr").count_steps(view_count=3) == 6000
    stages = h3dnet.load_method("h3dnet").stages
    assert sum(not stages[step.stage].decoder for step in build_schedule(stages, 6000)) == 300


@pytest.mark.parametrize("name", [path.stem for path in (get_resource_path("conf") / "method").glob("*.yaml")])
def test_method_name_matches_config_file_name(name):
    assert h3dnet.load_method(name, "small").name == name
