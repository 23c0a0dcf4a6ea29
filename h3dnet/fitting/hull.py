"""The visual hull: the space that every mask allows."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import normalize

from h3dnet.fields.sdf import evaluate_sdf
from h3dnet.fields.spline import Spline, blur_grid
from h3dnet.fields.volume import Volume
from h3dnet.fitting.posed_views import UNOBSERVED_MM, PosedViews
from h3dnet.geometry.arrays import smoothstep
from h3dnet.geometry.head_frame import HEAD_BOX, SKIN, SKULL_CENTRE

SKIN_CELL_MM = 8.0
SHOULDER_MM, BACK_MM = 140.0, 222.0
PROFILE_SINE = 0.95


@dataclass
class Hull:
    blur_mm: float
    body_margin_mm: float
    head_margin_mm: float
    """Large enough that the hull never clips the head."""
    nape_slope: float
    """The slope, toward the back, of the boundary between the two margins."""
    roundness: float
    """The radius of the back of the head, as a fraction of the hull's half width at that height."""

    def carve(self, padded_hull: Spline, views: PosedViews) -> Volume:
        """Return the tight hull, and write a smoothed hull with margins to `padded_hull`."""

        def compute_distances(points: Tensor) -> Tensor:
            outside_mask, outside_frame = views.compute_mask_distances(points)
            return (outside_mask - outside_frame - UNOBSERVED_MM * ~views.batch.valid_masks[:, None]).amax(dim=0)

        nodes = padded_hull.compute_nodes()
        distances, heights = (
            evaluate_sdf(compute_distances, nodes),
            nodes[..., 1] + self.nape_slope * nodes[..., 2].clamp(max=0),
        )
        margins = self.body_margin_mm + (self.head_margin_mm - self.body_margin_mm) * smoothstep(heights, -90, -40)
        # A shoulder that leaves the frame does not rise again beyond it.
        for side in (1, -1):
            columns = (side * nodes[:, 0, 0, 0] > SHOULDER_MM).nonzero()[:, 0]
            columns = columns if side > 0 else columns.flip(0)
            distances[columns] = distances[columns].cummax(dim=0).values
        # Views from the front barely bound hair behind the head, where the box would cut it flat.
        x, y, z = nodes.unbind(dim=-1)
        behind = -z - (BACK_MM - x.square() / 250 - (y + 10).square() / 450).clamp(min=BACK_MM - 50)
        behind = behind.maximum(self._compute_wedge_depths(distances.maximum(behind), nodes, views))
        padded = (distances - margins).maximum(behind).clamp(min=-100)
        padded_hull.coefficients.copy_(blur_grid(padded, self.blur_mm / padded_hull.cell))
        return Volume(distances.maximum(behind), nodes[0, 0, 0], padded_hull.cell)

    def _compute_wedge_depths(self, distances: Tensor, nodes: Tensor, views: PosedViews) -> Tensor:
        """Return the depth of each node in the wedge that three-quarter views leave behind a round head."""
        sine = max(float(normalize(views.cameras.centres[:, ::2], dim=1)[:, 0].abs().max()), 0.5)
        (x, y, z), inside = nodes.unbind(dim=-1), distances < 0
        tips = torch.where(inside, z + distances.clamp(min=-10), 0).amin(dim=(0, 2))
        rear = (inside & (z < tips[:, None] + 25)).float()
        centres, widths = (rear * x).sum(dim=(0, 2)) / (rear.sum(dim=(0, 2)) + 1e-6), -distances.amin(dim=(0, 2))
        radii = self.roundness * widths.clamp(1, 85)
        tips, centres, radii = (blur_grid(values, 1.5)[:, None] for values in (tips, centres, radii))
        lateral = (x - centres).abs().minimum(radii * (1 - sine**2) ** 0.5)
        depths = tips + radii * (1 / sine - 1) + lateral.square() / (2.6 * radii) - z - 3
        return depths - 100 * (sine > PROFILE_SINE) - 100 * smoothstep(y, -100, -200)


def build_skin_free_space(views: PosedViews) -> Volume:
    """Return the space between the head and a camera that sees bare skin there, such as that beside an ear."""
    nodes = HEAD_BOX.add_margin(40).lattice(SKIN_CELL_MM, views.device)
    points, view_ids = nodes.view(-1, 3), torch.arange(len(views), device=nodes.device)[:, None]
    skin = views.batch.predictions.sample_parts(view_ids.expand(-1, len(points)), views.project_points(points)[0])[SKIN]
    outward = normalize((points - points.new_tensor(SKULL_CENTRE)) * points.new_tensor([1, 0, 1]), dim=1)
    facing = smoothstep(normalize(views.cameras.centres, dim=1) @ outward.T, 0.1, 0.4)
    fractions = smoothstep(skin, 0.5, 0.9) * facing * (views.compute_mask_distances(points)[0] < 0)
    return Volume(fractions.amax(dim=0).view(nodes.shape[:3]), nodes[0, 0, 0], SKIN_CELL_MM)
