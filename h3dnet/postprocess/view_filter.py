"""Rejection of outlier views and masks after a fit."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from h3dnet.errors import FitError
from h3dnet.io import problems
from h3dnet.io.capture import ImageRecord
from h3dnet.io.scene import Scene
from h3dnet.postprocess.verification import POOR_IOU, ViewDiagnostics
from h3dnet.rendering.images import make_preview
from h3dnet.runs.logger import RunLogger


class ViewFilter:
    """Rejects a minority of the views or of their masks, so that the fit can be repeated without them."""

    def __init__(self, scene: Scene, logger: RunLogger) -> None:
        self.scene, self._logger = scene, logger
        self.bad_masks: set[int] = set()
        self._records = {
            view: replace(record, preview=make_preview(image, mask))
            for view, record, image, mask in zip(scene.views, scene.records, scene.images, scene.masks, strict=True)
        }

    @property
    def image_records(self) -> list[ImageRecord]:
        return [*self._records.values(), *(record for record in self.scene.capture.records if record.view is None)]

    def reject_outlier_views(self, diagnostics: Sequence[ViewDiagnostics], calibrated: bool) -> bool:
        """Reject views or masks according to `diagnostics`, and return whether the fit must be repeated."""
        results = dict(zip(self.scene.views, diagnostics, strict=True))
        outliers = [view for view in results if results[view].is_identity_outlier]
        if calibrated:
            self._validate_calibration(results, outliers)
        if outliers:
            self._reject_views(outliers, problems.DIFFERENT_FACE, len(results) / 2)
            return True
        self._reject_masks([view for view in results if results[view].is_mask_ignored], len(results) + 1)
        if mask_outliers := [view for view in results if results[view].is_mask_outlier]:
            # One invalid mask lowers the IoU of the other views, so reject one mask per fit.
            min_iou_view = min(mask_outliers, key=lambda view: results[view].iou)
            if not calibrated and self.scene.faces and min_iou_view not in self.scene.faces:  # Its camera may be wrong.
                self._reject_views([min_iou_view], problems.NOT_REGISTERED, len(results))
            else:
                self._reject_masks([min_iou_view], len(results) / 2 - len(self.bad_masks & results.keys()))
            return True
        self._report_problem([view for view in results if results[view].has_low_similarity], problems.POOR_MATCH)
        if occluded := [view for view in results if results[view].is_occluded]:
            self._records |= {view: self._records[view].add_problems(problems.OCCLUDED) for view in occluded}
            self._logger.log_warnings(f"In {len(occluded)} of {len(results)} images, {problems.OCCLUDED.text}.")
        return False

    def flag_missing_parallax(self) -> None:
        """Add the `NO_PARALLAX` problem to every active view, and log one warning."""
        self._records |= {view: self._records[view].add_problems(problems.NO_PARALLAX) for view in self.scene.views}
        warning = "The views are from one direction, so the head's depth is estimated from the prior alone."
        self._logger.log_warnings(warning)

    def _validate_calibration(self, results: Mapping[int, ViewDiagnostics], outliers: Sequence[int]) -> None:
        """Raise `FitError` for swapped cameras, or for several `outliers` unless they are a minority with good IoU."""
        self._report_problem([view for view in results if results[view].is_swapped], problems.WRONG_CAMERA, limit=2)
        if 2 * len(outliers) >= len(results) or any(results[view].iou < POOR_IOU for view in outliers):
            self._report_problem(outliers if len(outliers) > 1 else [], problems.WRONG_CAMERA, limit=2)

    def _reject_views(self, views: Sequence[int], problem: problems.Problem, limit: float) -> None:
        self._report_problem(views, problem, limit, " was rejected")
        self._records |= {view: self._records[view].mark_rejected() for view in views}
        self.scene = self.scene.select_views(
            [index for index, view in enumerate(self.scene.views) if view not in views]
        )

    def _reject_masks(self, views: Sequence[int], limit: float) -> None:
        new_views = [view for view in views if view not in self.bad_masks]
        self._report_problem(new_views, problems.BAD_MASK, limit, " was used without its outline")
        self.bad_masks.update(views)

    def _report_problem(
        self, views: Sequence[int], problem: problems.Problem, limit: float = 1e9, action: str = ""
    ) -> None:
        """Record and log `problem`. Raise `FitError` at `limit` or more `views`, where the inliers are ambiguous."""
        self._records |= {view: self._records[view].add_problems(problem) for view in views}
        names = [self._records[view].name for view in views]
        if names and len(names) >= limit:
            raise FitError(f"The images are inconsistent with a single head ({', '.join(names)}: {problem.text}).")
        for name in names:
            self._logger.log_warnings(f"{name}{action}: {problem.text}.")
