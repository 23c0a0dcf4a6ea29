"""Losses on feature tracks: the surface passes through their points, and the cameras reproject them."""

from dataclasses import dataclass, replace

from h3dnet.fitting.bundle import stack_rows
from h3dnet.fitting.losses import Residuals, SurfaceLoss, SurfaceSamples
from h3dnet.fitting.readings import Quadratic, cauchy


@dataclass
class TrackPoints(SurfaceLoss):
    skin_sigma_pixels: float
    """Error from skin motion and patch curvature. In pixels, because coarse images match shading instead of pores."""

    def __call__(self, samples: SurfaceSamples) -> Residuals | None:
        tracks, parameters, bundle = samples.state.tracks, samples.state.views.parameters, samples.settings.bundle
        if not len(tracks.points):
            return None
        points, _, jacobians, weights = bundle.triangulate_tracks(tracks, parameters)
        _, distances, gradients = (reading := samples.read(points)).probe
        solved = bundle.solve_points(stack_rows(jacobians), gradients.detach()[..., None])
        if "cameras" in samples.stage.free:
            view_jacobians = (jacobians @ solved).mT @ jacobians @ parameters.compute_blocks(tracks.views, points)
            reading = reading._replace(view_jacobian=-parameters.scatter_blocks(tracks.views, view_jacobians))
        skin_sigmas = self.skin_sigma_pixels * samples.state.views.batch.pixel_mm[tracks.views[0]]
        sigmas = ((gradients.detach() * solved[..., 0]).sum(dim=1) + skin_sigmas**2).sqrt()
        return Residuals((distances / sigmas * weights[0, :, 0] * cauchy(distances, 2 * sigmas).sqrt())[None], reading)


class Reprojection(SurfaceLoss):
    def __call__(self, samples: SurfaceSamples) -> Quadratic | None:
        state, bundle = samples.state, samples.settings.bundle
        if "cameras" not in samples.stage.free or not len(state.tracks.points):
            return None
        bundle = replace(bundle, outlier_sigmas=samples.stage.track_outlier_scale * bundle.outlier_sigmas)
        return bundle.compute_cost(state.tracks, state.views.parameters)
