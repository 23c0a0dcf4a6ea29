"""The samples of one step: where rays hit the surface, and which views see those points."""

import zlib
from dataclasses import dataclass
from functools import cached_property, partial

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import normalize

from h3dnet.errors import FitError
from h3dnet.fields.volume import Volume
from h3dnet.fitting.bundle import BundleAdjustment
from h3dnet.fitting.camera_model import CameraModel
from h3dnet.fitting.patches import PatchMatcher
from h3dnet.fitting.plane_sweep import PlaneSweep
from h3dnet.fitting.posed_views import PosedViews
from h3dnet.fitting.readings import FieldLinearization, linearise_field
from h3dnet.fitting.scene_views import SceneViews
from h3dnet.fitting.schedule import FastStage
from h3dnet.fitting.state import FitState
from h3dnet.fitting.view_parameters import ViewParameters
from h3dnet.fitting.visibility import SourceViews, compute_visibility
from h3dnet.geometry.cameras import Rays
from h3dnet.geometry.head_frame import BOUNDS, FLOOR_MM, HEAD_BOX
from h3dnet.prior.shape_model import Points, ShapeModel, ViewIndices
from h3dnet.rendering.tracer import Hits, compute_hits, sphere_trace

CHUNK_SIZE = 4096


@dataclass
class SurfaceSampler:
    """Settings of the surface sampling, and of the measurements that several losses use."""

    marching_steps: int
    max_sources: int
    max_search_views: int
    """The number of each sample's source views that the plane sweep, tracks and photometric bundle use."""
    max_subset_size: int
    """The number of samples used for the lighting, the inner contours and the photometric bundle."""
    min_visibility: float
    hair_motion_mm: float
    """Added to the silhouette sigma of hair if the head may have turned between images."""
    patches: PatchMatcher
    sweep: PlaneSweep
    bundle: BundleAdjustment

    def sample_surface(
        self, state: FitState, stage: FastStage, seed: str, previous: "SurfaceSamples | None" = None
    ) -> "SurfaceSamples":
        """Rays start at the hits of `previous`, or else on a randomly shifted lattice."""
        shape, views, frees_latents = state.shape, state.views, "latents" in stage.free
        if previous:
            volume, rays, areas = previous.volume, Rays(previous.points, -previous.normals), previous.areas
        else:
            box = BOUNDS.add_margin(2 * stage.spacing_mm * float(_draw_uniform(f"{seed} lattice", 1)))
            volume = Volume.from_sdf(shape.sdf, box, 2 * stage.spacing_mm, 2, views.device)
            rays, areas = sample_surface_rays(volume)
        # With constant latents, the surface moves so little that the Newton step in compute_hits suffices.
        static = None if frees_latents else previous
        near, steps = torch.zeros_like(areas), 0 if static else self.marching_steps
        depths, _ = sphere_trace(shape.sdf, rays, near, near + volume.cell, steps, stage.spacing_mm / 4)
        reading = linearise_field(shape, rays.get_points(depths), frees_latents)
        hits = compute_hits(rays, reading.probe)
        points, normals = hits.points.detach(), hits.normals.detach()
        areas = areas * (hits.probe.distances.detach().abs() < stage.spacing_mm / 2)
        outside = views.compute_mask_distances(points)
        seen = static.seen if static else compute_visibility(views, points, normals, volume.cell, outside)
        sources = self._select_sources(views, points, seen * (areas > 0), seed)
        if "cameras" in stage.free and len(sources.hits):
            slots = sources.hits.new_full(areas.shape, -1)
            slots[sources.hits] = torch.arange(len(sources.hits)).to(slots)
            jacobian = partial(_compute_camera_jacobian, views.parameters.camera_model, sources, slots, points, normals)
            reading = reading._replace(view_jacobian=jacobian)
        geometry = volume, reading, hits, points, normals, areas
        return SurfaceSamples(state, stage, self, seed, *geometry, outside, seen, sources)

    def _select_sources(self, views: PosedViews, points: Points, visibility: Tensor, seed: str) -> SourceViews:
        counts = (visibility > self.min_visibility).sum(dim=0)
        hits = (counts > 1).nonzero()[:, 0]
        visibility, slot_count = visibility[:, hits], int(counts.max().clamp(1, self.max_sources))
        # Weighted random sampling gives wider baselines than the top views, which are adjacent.
        keys = visibility / -_draw_uniform(f"{seed} sources", *visibility.shape).to(points.device).log()
        weights = visibility.gather(0, indices := keys.topk(slot_count, dim=0).indices)
        return SourceViews(hits, indices, weights, *views.parameters.linearise_projection(indices, points[hits]))


@dataclass(frozen=True)
class SurfaceSamples:
    """The read-only input of a `SurfaceLoss`."""

    state: FitState
    stage: FastStage
    settings: SurfaceSampler
    seed: str
    volume: Volume
    """A coarse approximation of the field."""
    reading: FieldLinearization
    hits: Hits
    """Differentiable with respect to `reading`, unlike `points` and `normals`."""
    points: Points
    normals: Points
    areas: Float[Tensor, " n"]
    """The surface area that each sample represents, in square mm. Zero if its ray did not converge."""
    mask_distances: tuple[Float[Tensor, "view n"], Float[Tensor, "view n"]]
    seen: Float[Tensor, "view n"]
    sources: SourceViews

    @property
    def shape(self) -> ShapeModel:
        return self.state.shape

    @property
    def views(self) -> SceneViews:
        return SceneViews(self.state.views)

    @property
    def advances(self) -> Float[Tensor, " n"]:
        """The outward displacement in this step: zero in value, with the gradient of that displacement."""
        return ((self.hits.points - self.points) * self.normals).sum(dim=1)

    @cached_property
    def parts(self) -> Float[Tensor, "part n"]:
        return self.state.views.sample_parts(self.points, self.seen)

    @cached_property
    def patch_matches(self) -> Float[Tensor, "3 n"]:
        """The result of `PatchMatcher.match_patches`, and zero where fewer than two views see a sample."""
        patches, images = self.settings.patches, self.state.views.batch.pyramid.get_brightness(self.stage.blur_mm)
        matches, spacing_mm = self.areas.new_zeros(3, len(self.areas)), patches.get_spacing(self.stage.blur_mm)
        for chunk in self.sources.split_hits(CHUNK_SIZE):
            matches[:, chunk.hits] = patches.match_patches(images, chunk, self.normals[chunk.hits], spacing_mm)
        return matches

    @cached_property
    def plane_sweep(self) -> Float[Tensor, "2 n"]:
        """The result of `PlaneSweep.search_offsets`, and zero where there is none."""
        views, settings, result = self.state.views, self.settings, self.areas.new_zeros(2, len(self.areas))
        sweep = settings.sweep
        # A neck that twists between images has its NCC peak at an incorrect offset.
        if self.stage.search_mm and len(self.sources.hits) and all(views.observations.use_body):
            images = views.batch.pyramid.get_brightness(sweep.blur_mm)
            surface = [self.points, self.normals, self.areas]
            sources, radius_mm = self.sources.take_first(settings.max_search_views), self.stage.search_mm
            result[:, sources.hits] = sweep.search_offsets(settings.patches, images, sources, surface, radius_mm)
        return result

    def random(self, stream: str, *shape: int) -> Tensor:
        """Return uniform numbers that depend only on the seed, the step and the name of the `stream`."""
        return _draw_uniform(f"{self.seed} {stream}", *shape).to(self.points.device)

    def read(self, points: Points, views: ViewIndices = None, hair: Tensor | None = None) -> FieldLinearization:
        """Linearise the field at constant `points`."""
        return linearise_field(self.shape, points, "latents" in self.stage.free, views, hair)


def _draw_uniform(seed: str, *shape: int) -> Tensor:
    return torch.rand(shape, generator=torch.Generator().manual_seed(zlib.crc32(seed.encode())))


def _compute_camera_jacobian(
    model: CameraModel, sources: SourceViews, slots: Tensor, points: Points, normals: Points, indices: Tensor
) -> Float[Tensor, "n 1 unknown"]:
    """Return the camera Jacobian of the normal offset at which the patches of the samples at `indices` match."""
    sources, points, normals = sources.select_hits(slots[indices]), points[indices], normals[indices]
    rays = points - model.cameras.centres[sources.views]
    rays = rays / (rays * normals).sum(dim=-1, keepdim=True).clamp(max=-1e-3)
    # A unit offset shifts each view's patch by the tangential component of its ray. Invert that by least squares.
    weights = sources.weights[..., None]
    shifts = rays - (weights * rays).sum(dim=0) / weights.sum(dim=0).clamp(min=1e-9)
    inverse = weights * shifts / ((weights * shifts.square()).sum(dim=(0, 2)) + 1e-4)[:, None]
    inverse = inverse - normals * (inverse * rays).sum(dim=-1, keepdim=True)
    blocks = (inverse[..., None] * model.compute_point_jacobians(sources.views, points)).sum(dim=-2, keepdim=True)
    return ViewParameters(model).scatter_blocks(sources.views, blocks) * (slots[indices, None, None] >= 0)


def sample_surface_rays(volume: Volume) -> tuple[Rays, Float[Tensor, " n"]]:
    """Return evenly spaced rays that start near the surface and follow its inward normal, and the area of each.

    Such rays never graze the surface, converge in one or two steps, and cover regions that no camera sees.
    """
    origins, directions, areas = [], [], []
    for lattice, on_head in ((volume, False), (volume.crop_to_box(HEAD_BOX).upsample_grid(), True)):
        nodes = lattice.compute_band_mask(0.8).nonzero()
        points = lattice.origin + lattice.cell * nodes
        in_region = (HEAD_BOX.contains_points(points) == on_head) & (points[:, 1] > FLOOR_MM - lattice.cell)
        points, values = points[in_region], lattice.values[nodes[in_region].unbind(dim=1)]
        gradients = volume.estimate_gradients(points)
        distances = values / gradients.norm(dim=1).clamp(min=1e-3)
        shell = distances.abs() < lattice.cell / 2  # A shell one cell thick contains one node per cell of area.
        inward = -normalize(gradients[shell], dim=1)
        origins.append(points[shell] + distances[shell, None] * inward)
        directions.append(inward)
        areas.append(torch.full_like(inward[:, 0], lattice.cell**2))
    if not sum(map(len, origins)):
        raise FitError("The fit diverged: its field has no finite surface.")
    return Rays(torch.cat(origins), torch.cat(directions)), torch.cat(areas)
