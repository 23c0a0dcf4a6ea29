"""Clothes, headwear, spectacles and hands, fitted to a synthetic person."""

import numpy as np
import trimesh
from scipy.spatial.transform import Rotation

from h3dnet.geometry.arrays import Array, smoothstep
from h3dnet.geometry.cameras import angles_to_directions
from h3dnet.geometry.head_frame import compute_neck_height
from h3dnet.synthetic.hair import SKULL_CENTRE, SmoothNoise
from h3dnet.synthetic.portraits.faces import Person
from h3dnet.synthetic.portraits.materials import Material, sample_log_uniform
from h3dnet.synthetic.portraits.meshes import PortraitMesh, merge_meshes

NECK_AXIS_Z = -8.0


def build_clothes(person: Person, rng: np.random.Generator) -> list[PortraitMesh]:
    """Return a top with a crew, high, scoop or V neckline, and optionally a collar, a jacket and a scarf."""
    neckline = rng.choice(
        [rng.uniform(-150, -118), rng.uniform(-110, -80), rng.uniform(-200, -150)], p=[0.72, 0.1, 0.18]
    )
    layers = [(Material.SHIRT, rng.uniform(2, 6), float(neckline), rng.uniform(0, 90) * (rng.random() < 0.3))]
    if rng.random() < 0.35:
        layers.append((Material.JACKET, rng.uniform(9, 18), rng.uniform(-140, -105), rng.uniform(0, 400)))
    meshes, folds = [], SmoothNoise.from_rng(rng, (18, 45, 18))
    for material, thickness_mm, height, plunge_mm in layers:
        for surface in (person.head, person.body):
            points = surface.vertices
            opening = plunge_mm * (1 - np.abs(points[:, 0]) / 65).clip(min=0) * smoothstep(points[:, 2], -10, 30)
            shoulders = 1.5 * (np.abs(points[:, 0]) - 100).clip(min=0) * (surface is person.body)
            depths = height - opening + shoulders - compute_neck_height(points)
            offsets = thickness_mm * (1 + 0.25 * folds(points)).clip(min=0.4) * (0.4 + 0.6 * smoothstep(depths, 0, 25))
            meshes.append(
                PortraitMesh.from_triangles(
                    points + offsets[:, None] * surface.normals, surface.faces, material, depths
                )
            )
    angles, t = np.linspace(-1, 1, 40)[:, None], np.linspace(0, 1, 12)
    if rng.random() < 0.3:  # A collar, open at the front.
        angles, radii = np.pi + angles * rng.uniform(2.5, 3.1), rng.uniform(60, 72) + rng.uniform(8, 30) * t**0.7
        meshes.append(
            _revolve_around_neck(angles, radii, rng.uniform(-115, -90) - rng.uniform(30, 50) * t, layers[-1][0])
        )
    elif rng.random() < 0.15:  # A scarf or a lowered hood.
        radius_mm = rng.uniform(14, 32) * (1 + 0.15 * np.sin(3 * angles + 9 * t + rng.normal()))
        radii, heights = 52 + radius_mm * (1 + np.sin(2 * np.pi * t)), -118 + 1.3 * radius_mm * np.cos(2 * np.pi * t)
        meshes.append(_revolve_around_neck(np.pi * angles, radii, heights, Material.JACKET))
    return meshes


def _revolve_around_neck(angles: Array, radii: Array, neck_heights: Array, material: Material) -> PortraitMesh:
    z = NECK_AXIS_Z + 1.05 * radii * np.cos(angles)
    return PortraitMesh.from_grid(np.stack([radii * np.sin(angles), neck_heights - 0.35 * z, z], axis=-1), material)


def build_hat(person: Person, rng: np.random.Generator) -> tuple[list[PortraitMesh], Array]:
    """Return a beanie, a cap or a brimmed hat, and the height of its edge at every head vertex."""
    front_mm, back_mm, thickness_mm = rng.uniform(66, 98), rng.uniform(-5, 50), rng.uniform(6, 16)

    def compute_edge(points: Array) -> Array:
        return np.interp(points[..., 2], [-95, 105], [back_mm, front_mm])

    yaws = np.linspace(-180, 180, 49)[:, None]
    edge_pitches = np.degrees(
        np.arcsin((compute_edge(100 * angles_to_directions(yaws, 0 * yaws)) - SKULL_CENTRE[1]) / 98)
    )
    t = np.linspace(0, 1, 14)
    directions = angles_to_directions(yaws + 0 * t, edge_pitches + (90 - edge_pitches) * t)
    radii = person.skull.compute_radii(directions.reshape(-1, 3)).reshape(len(yaws), -1) + thickness_mm
    crown = SKULL_CENTRE + (radii + rng.uniform(0, 30) * np.sin(np.pi * t / 2) ** 2)[..., None] * directions
    meshes, kind = (
        [PortraitMesh.from_grid(crown, Material.HAT)],
        rng.choice(["beanie", "cap", "brimmed"], p=[0.35, 0.5, 0.15]),
    )
    if kind != "beanie":
        outward = angles_to_directions(yaws, 0 * yaws)
        forward = np.cos(np.radians(yaws * 1.25).clip(-np.pi / 2, np.pi / 2))[..., None] ** 0.6 * [0, 0, 1]
        extent = (forward if kind == "cap" else outward) * rng.uniform(45, 80)
        droop = np.linalg.norm(extent, axis=-1, keepdims=True) * (rng.uniform(-0.15, 0.3) + 0.4 * outward[..., :1] ** 2)
        meshes.append(PortraitMesh.from_grid(crown[:, :1] + t[::4, None] * (extent - droop * [0, 1, 0]), Material.BRIM))
    return meshes, compute_edge(person.head.vertices)


def build_headscarf(person: Person, canonical: Array, rng: np.random.Generator) -> PortraitMesh:
    """Return a scarf over the skull, ears and neck. `canonical` holds the head's vertices on the mean head."""
    points, (x, y, z) = person.head.vertices, canonical.T
    depths = np.maximum(70 * np.hypot(x / rng.uniform(60, 70), (y - 4) / rng.uniform(80, 95)) - 70, 35 - z)
    sphere_sdf = person.skull.compute_sdf(points)
    smoothed = points - (sphere_sdf * smoothstep(y, -50, -20) * (z < 45))[:, None] * trimesh.unitize(
        points - SKULL_CENTRE
    )
    outward = trimesh.unitize(points - np.c_[0 * x, y.clip(-200, 45), 0 * z + 5])
    thickness = rng.uniform(17, 26) + 2 * SmoothNoise.from_rng(rng, (30, 12, 30))(points) + 10 * smoothstep(y, -30, -90)
    positions = smoothed + (2 + thickness * smoothstep(depths, -3, 18))[:, None] * outward
    return PortraitMesh.from_triangles(positions, person.head.faces, Material.HAT, depths)


def build_spectacles(landmarks: Array, half_width_mm: float, rng: np.random.Generator) -> list[PortraitMesh]:
    """Return frames with clear or dark lenses. `landmarks` are the person's 68, and `half_width_mm` the skull's."""
    radius_mm, exponent = sample_log_uniform(rng, 0.7, 3.2), rng.uniform(0.45, 1)
    half_size, centre = rng.uniform([23, 14], [29, 25]), landmarks[27] + rng.normal([0, -8, 8], [0, 3, 1.5])
    angles, is_dark, offset_mm = np.linspace(0, 2 * np.pi, 33), rng.random() < 0.15, half_size[0] + rng.uniform(6, 10)
    circle = np.c_[np.cos(angles), np.sin(angles)]
    outline = np.sign(circle) * np.abs(circle) ** exponent * half_size
    outline[:, 0] *= 1 + rng.uniform(0, 0.15) * outline[:, 1] / half_size[1]
    rim = np.c_[outline + np.array([offset_mm, 0]), -0.003 * (outline[:, 0] + offset_mm) ** 2]
    hinge, meshes = rim[2], []
    temple = np.array(
        [
            hinge,
            [half_width_mm, hinge[1], -22],
            [half_width_mm + 2, 2, -95],
            [half_width_mm - 1, -4, -122],
            [half_width_mm - 6, -25, -138],
        ]
    )
    for side in ([1, 1, 1], [-1, 1, 1]):
        for curve in (rim, temple, np.array([[0, hinge[1] + 2, 1], rim[14] / [2, 1, 1], rim[14]])):
            meshes.append(PortraitMesh.from_tube(centre + side * curve, radius_mm, Material.FRAME))
        if is_dark:
            meshes.append(
                PortraitMesh.from_grid(centre + side * np.stack([rim, 0 * rim + rim.mean(axis=0)]), Material.LENS)
            )
    return meshes


def build_hand(rng: np.random.Generator) -> PortraitMesh:
    """Return a hand with its forearm, or a held object, in front of the face."""
    t, meshes = np.linspace(0, 1, 12)[:, None], []
    rounding = np.sqrt(1 - t[:, 0] ** 12)
    if rng.random() < 0.3:
        radii = sample_log_uniform(rng, 5, 35) * rounding
        meshes.append(PortraitMesh.from_tube([0, -300, 0] + t * [0, 360, 0], radii, Material.OBJECT))
    else:
        spread, curl = rng.uniform(0, 0.2), rng.uniform(0, 60)
        for x, length in zip((-29, -10, 9, 27, -42), (72, 82, 76, 60, 15), strict=True):
            palm = [0.5 * x, -95, 0] + t * [0.5 * x, 95, 0]
            finger = [x, 0, 0] + t * length * [spread * x / 20, 1, 0] - t**2 * [0, 0, curl * rng.uniform(0.6, 1)]
            radii = np.r_[np.linspace(19, 11.5, len(t))[:-1], np.linspace(10.5, 7.5, len(t)) * rounding]
            meshes.append(PortraitMesh.from_tube(np.r_[palm[:-1], finger], radii, Material.HAND))
        meshes.append(
            PortraitMesh.from_tube([0, -500, 0] + t * [0, 430, 0], np.linspace(45, 24, len(t)), Material.HAND)
        )
    mesh, yaw = merge_meshes(meshes), rng.normal(0, 45)
    rotation = Rotation.from_euler("zxy", [rng.normal(0, 25), rng.normal(-8, 8), yaw], degrees=True)
    positions = rotation.apply(mesh.positions + np.array([0, rng.uniform(-100, 0), rng.uniform(125, 160)]))
    return mesh._replace(positions=positions, normals=rotation.apply(mesh.normals), canonical=positions)
