import pytest
from quality import compare_results

BASELINE = {
    "people": [
        {"a": {"failed": 0, "profile_mm": error, "outline_iou": 1 - error / 10}, "b": {"failed": 0, "profile_mm": 9.0}}
        for error in (0.39, 0.40, 0.41)
    ]
}


@pytest.mark.parametrize(
    ("metrics", "expected"),
    [
        ({"profile_mm": 0.42, "outline_iou": 0.958}, []),
        ({"profile_mm": 0.2, "outline_iou": 0.99}, []),
        ({"profile_mm": 0.45}, ["profile_mm", "profile_mm"]),
        ({"outline_iou": 0.95}, ["outline_iou", "outline_iou"]),
        ({"failed": 1}, ["failed"]),
    ],
)
def test_only_regressions_beyond_seed_noise_are_marked(metrics, expected):
    lines, has_regression = compare_results({"people": [{"a": metrics}]}, BASELINE)
    assert [line.split()[1] for line in lines if line.endswith("WORSE")] == expected
    assert has_regression == bool(expected)
