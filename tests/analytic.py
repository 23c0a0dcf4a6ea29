"""A sphere with closed-form images, silhouettes, landmarks and cues, and a shape model to fit to them."""

from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import torch
from torch.nn.functional import normalize

import h3dnet
from h3dnet.fitting.optim.levenberg_marquardt import SolverSummary
from h3dnet.fitting.optim.problem import Problem
from h3dnet.fitting.posed_views import PosedViews
from h3dnet.fitting.schedule import FastStage
from h3dnet.fitting.state import FitState
from h3dnet.fitting.tracks import Tracks
from h3dnet.geometry.cameras import Cameras, angles_to_directions, make_pixel_grid
from h3dnet.io.scene import Scene
from h3dnet.preprocess.head_pose import HeadPose, LandmarkObservation
from h3dnet.preprocess.observations import Observations
from h3dnet.prior.detail import Detail
from h3dnet.prior.shape_model import ShapeModel

CENTRE, RADIUS, IMAGE_SIZE = torch.tensor([0.0, 20, 25]), 100.0, 320
RADIUS_OFFSET, SHIFT, GRADIENT_SCALE, RIPPLE = range(4)
METHOD = h3dnet.load_method()
GRIDS = list(METHOD.grids)[:3]
STAGE = replace(METHOD.stages["fine"], spacing_mm=4, outline_mm=3, free=["latents"], non_face_weight=1)


class SphereModel(ShapeModel):
    """Equals the ground-truth sphere when all latents are zero."""

    def __init__(self):
        super().__init__(None, self.Settings(), latents=4)

    def to_canonical(self, points, views=None):
        return points - self.latents[..., SHIFT, None] * points.new_tensor([1, 0, 0])

    def distances(self, points, views=None):
        offset, _, scale, ripple = self.latents.unbind(-1)
        radii = (self.to_canonical(points, views) - CENTRE).norm(dim=1)
        return (1 + scale) * (radii - RADIUS - offset - ripple * (points[:, 0] / 6).cos())


def intersect_sphere(rays, radius=RADIUS):
    """Return each ray's hit (or closest approach, if it misses) and its distance from the centre."""
    depths = ((CENTRE - rays.origins) * rays.directions).sum(dim=1)
    ray_distances = (rays.get_points(depths) - CENTRE).norm(dim=1)
    return rays.get_points(depths - (radius**2 - ray_distances**2).clamp(min=0).sqrt()), ray_distances


@cache
def make_observations(yaws, textured):
    """Render the sphere with texture and no shading if `textured`, else untextured with a camera-fixed light."""
    rng, centre, size = np.random.default_rng(0), CENTRE.double().numpy(), (IMAGE_SIZE, IMAGE_SIZE)
    centres = centre + 800 * angles_to_directions(np.array(yaws), np.zeros(len(yaws)))
    cameras = Cameras.from_look_at(centres, centre, 1100.0, IMAGE_SIZE)
    frequencies, phases = torch.tensor(rng.normal(0, 0.5, (3, 60))), torch.tensor(rng.uniform(0, 7, 60))
    anchors = centre + RADIUS * angles_to_directions(rng.uniform(-30, 30, 60), rng.uniform(-30, 30, 60))
    images, masks, landmarks, cues = [], [], [], {"normal": [], "depth": []}
    for view, (origin, rotation) in enumerate(zip(cameras.centres, cameras.rotations, strict=True)):
        points, ray_distances = intersect_sphere(cameras.generate_rays(view, make_pixel_grid(*size).double()))
        normals = normalize(points - CENTRE, dim=1) @ rotation.T
        shading = 0.4 * (normals @ origin.new_tensor([0.6, -0.3, -0.5])).exp() - 0.03
        grey = 0.5 + 0.02 * (points @ frequencies + phases).sin().sum(dim=1) if textured else shading
        images.append((255 * grey.clamp(0, 1)).round().byte().view(*size, 1).repeat(1, 1, 3).numpy())
        masks.append((255 * (0.5 + (RADIUS - ray_distances) / 0.73).clamp(0, 1)).byte().view(size).numpy())
        maps = {"normal": normals * origin.new_tensor([1, -1, -1]), "depth": (points - origin) @ rotation[2:].T / 1000}
        for name, values in maps.items():
            cues[name].append(
                values.masked_fill(ray_distances[:, None] > RADIUS, np.nan).float().view(*size, -1).numpy()
            )
        directions = normalize(torch.tensor(anchors) - origin, dim=1).numpy()
        landmarks.append(LandmarkObservation(view, origin.numpy(), directions, anchors, np.full(len(anchors), 3.0)))
    scene = Scene(images, masks, cameras, range(len(yaws)), cues=cues)
    return replace(Observations.from_head_pose(scene, HeadPose(np.eye(4), landmarks, True)), shows_head=False)


@cache
def make_views(yaws=(0.0, -30.0, 30.0), textured=True):
    """The views have exact predictions of the sphere's geometry."""
    views = PosedViews.from_observations(make_observations(yaws, textured), torch.device("cpu"), 0.6)
    maps = views.batch.predictions
    pixels = maps.cell_size * (make_pixel_grid(*maps.parts.shape[2:]) + 0.5) - 0.5
    for view, rotation in enumerate(views.cameras.rotations):
        points, ray_distances = intersect_sphere(views.cameras.generate_rays(view, pixels))
        maps.canonical[view].view(3, -1)[:] = points.T
        maps.normals[view].view(3, -1)[:] = rotation @ (points - CENTRE).T / RADIUS
        maps.sigmas[view].view(2, -1)[:, ray_distances < 0.9 * RADIUS] = torch.tensor([[4.0], [0.15]])
    return views


@dataclass
class SingleStageFit:
    """Runs chosen losses on a state, under one stage."""

    state: FitState
    stage: FastStage
    latent_weight: float = 1e-3
    summary: SolverSummary = SolverSummary()  # noqa: RUF009

    @classmethod
    def from_shape(cls, shape, yaws=(0.0, -30.0, 30.0), textured=True, **stage):
        views = make_views(yaws, textured)
        shape.detail = Detail(list(METHOD.grids.values())[:3], METHOD.hull_clip)
        hull = METHOD.hull.carve(shape.requires_grad_(False).detail.hull, views)
        shape.detail.hull.coefficients.fill_(-1000)
        shape.detail.levels_in_use = 3
        return cls(FitState(shape, views, hull, Tracks.create_empty(views.device)), replace(STAGE, **stage))

    @property
    def shape(self):
        return self.state.shape

    def sample_surface(self, previous=None):
        return METHOD.sampling.sample_surface(self.state, self.stage, "seed", previous)

    def match_tracks(self):
        samples = self.sample_surface()
        geometry = samples.sources.take_best(3), samples.points, samples.normals
        tracks = METHOD.tracker.find_tracks(self.state.views.batch, *geometry, False, False)
        self.state = replace(self.state, tracks=tracks)

    def move_views(self, step):
        views = self.state.views
        self.state = replace(self.state, views=replace(views, parameters=views.parameters.add_step(step)))

    def solve_loss(self, loss, weight=1.0):
        """Take one step on the result of a loss."""
        free, parameters = self.stage.free, self.state.views.parameters
        view_prior = parameters.compute_prior_cost(METHOD.camera_weight) if "cameras" in free else None
        latents = self.shape.latents[: None if "latents" in free else 0]
        problem = Problem(
            latents, self.latent_weight, view_prior, [GRIDS.index(name) for name in free if name in GRIDS]
        )
        problem.add_loss("tested", weight, loss)
        self.state, self.summary = METHOD.solver.run_step(problem, self.state, self.summary, self.stage.spacing_mm)

    def run_steps(self, loss, count=1, weight=1.0):
        for _ in range(count):
            self.solve_loss(loss(self.sample_surface()), weight)
