"""Hair, brows and beards as strands. Guide strands grow over the head and body, and clumps of strands follow them."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import trimesh
from scipy.spatial.transform import Rotation

from h3dnet.geometry.arrays import Array, smoothstep
from h3dnet.geometry.head_frame import compute_neck_height
from h3dnet.geometry.surface import build_kd_tree
from h3dnet.synthetic.colouring import BROWS, LIPS, compute_line_distance, compute_polygon_sdf
from h3dnet.synthetic.hair import HAIRLINE_DEG, HAIRLINE_MM, SKULL_CENTRE, SmoothNoise
from h3dnet.synthetic.portraits.faces import FaceModel, Person
from h3dnet.synthetic.portraits.materials import Material, sample_log_uniform
from h3dnet.synthetic.portraits.meshes import PortraitMesh

STYLE_PROBABILITIES = {"bald": 0.05, "cropped": 0.12, "short": 0.26, "afro": 0.08, "loose": 0.29, "tied": 0.2}
GUIDE_COUNT, CLUMP_SIZE, DOWN = 700, 11, np.array([0, -1.0, 0])
Comb = Callable[[Array], Array]  # Returns the direction in which hair is combed at points.


class Growth(NamedTuple):
    lengths_mm: Array
    comb: Comb
    lift: float = 0.2  # The outward component of the direction at the root.
    gravity: float = 0.0
    height_mm: float = 2.0  # The maximum distance from the skin at which a guide comes to rest.
    point_count: int = 7


class Clumping(NamedTuple):
    size: int = CLUMP_SIZE
    radius_mm: float = 4.0
    taper: float = 0.3  # The fraction by which a clump narrows towards its tip.
    curl_mm: float = 0.0
    curl_turns: float = 0.0
    frizz_mm: float = 0.3


class Groomer:
    def __init__(self, model: FaceModel, person: Person, rng: np.random.Generator) -> None:
        self._model, self._person, self._rng = model, person, rng
        self._canonical = model.neutral[: len(person.head.vertices)]
        is_collider = ~model.ear_mask & (np.arange(len(self._canonical)) % 2 == 0)
        self._normals = np.r_[person.head.normals[is_collider], person.body.normals[::2]]
        clothed_body = (person.body.vertices + 8 * person.body.normals)[::2]
        self._colliders = build_kd_tree(np.r_[person.head.vertices[is_collider], clothed_body])

    def build_hair(self, max_root_height: Array | None) -> list[PortraitMesh]:
        """Return a random hairstyle. Per vertex, `max_root_height` is the edge of a hat, under which hair is flat."""
        rng, (x, y, z) = self._rng, self._canonical.T
        style = str(rng.choice(list(STYLE_PROBABILITIES), p=list(STYLE_PROBABILITIES.values())))
        azimuths, is_short = np.degrees(np.abs(np.arctan2(x, z - SKULL_CENTRE[2]))), style in ("cropped", "short")
        recession_mm = (
            rng.normal(-4, 5) + rng.exponential(9 if is_short else 3) * smoothstep(azimuths, 0, 30) ** rng.random()
        )
        hairline = np.interp(azimuths, HAIRLINE_DEG, HAIRLINE_MM - [0, 0, 0, 0, rng.uniform(0, 25), 0, 0, 0, 0, 0])
        hairline += recession_mm * smoothstep(azimuths, 62, 35) + 1.5 * SmoothNoise.from_rng(rng, (8, 8, 8))(
            self._canonical
        )
        density = smoothstep((y - hairline) / rng.uniform(3, 10), -1, 1) * ~self._model.ear_mask * (style != "bald")
        if is_short and rng.random() < 0.15:  # Pattern baldness.
            density *= smoothstep(y - 0.25 * z.clip(max=0) - rng.uniform(85, 110), 15, -15)
        if not density.any():
            return []
        opacity = rng.uniform(0.55, 1) if style == "cropped" else 1.0
        fade = smoothstep(y, rng.uniform(-60, 20), 80) ** (rng.random() * (is_short and rng.random() < 0.35))
        meshes = [self._build_skin_layer(opacity * density * (0.45 + 0.55 * fade), Material.SCALP)]
        if max_root_height is not None:
            density, style = density * (y < max_root_height + 4), "loose" if style == "loose" else "cropped"
        if density.any():
            roots, normals = self._sample_roots(density**2, GUIDE_COUNT)
            styles = {
                "cropped": self._crop_hair,
                "short": self._comb_short,
                "afro": self._grow_afro,
                "tied": self._tie_hair,
            }
            meshes += styles.get(style, self._comb_loose)(roots, normals)
        return meshes

    def build_brows(self) -> list[PortraitMesh]:
        rng, points = self._rng, self._canonical
        lines = [points[self._model.landmarks[brow]] - [0, rng.normal(2.5, 0.3), 0] for brow in BROWS]
        width_mm = rng.uniform(3, 7.5) * (1 - 0.5 * smoothstep(np.abs(points[:, 0]), 35, 60))
        distances = np.min([compute_line_distance(points, line) for line in lines], axis=0)
        density = smoothstep(distances / width_mm, 1.2, 0.4) * (points[:, 2] > 70)
        roots, normals = self._sample_roots(density, int(rng.uniform(80, 500)))
        growth = Growth(rng.uniform(3, 7, len(roots)), lambda p: np.sign(p) * [1, 0, 0] + [0, 0.15, 0], 0.1, 0, 0.5, 3)
        strands = self._build_clumps(self._grow_guides(roots, normals, growth), Clumping(1, 0.2), Material.BROW)
        return [self._build_skin_layer(rng.uniform(0.1, 0.7) * density, Material.BROW), strands]

    def build_beard(self) -> list[PortraitMesh]:
        rng, points = self._rng, self._canonical
        abs_x, y, z = np.abs(points[:, 0]), points[:, 1], points[:, 2]
        cheek_line = np.interp(abs_x, [0, 20, 32, 55, 70, 76], [-13, -15, -24, rng.uniform(-35, -10), 0, 25])
        density = smoothstep(y - cheek_line, 4, -6) * smoothstep(compute_neck_height(points), -72, -55)
        density *= smoothstep(z, 18, 32) * ~self._model.ear_mask
        density *= smoothstep(compute_polygon_sdf(points, points[self._model.landmarks[LIPS]]), 0.5, 4)
        full, goatee, moustache = np.ones_like(y), smoothstep(abs_x, 38, 28), smoothstep(abs_x, 36, 28) * (y > -34)
        density *= (full, goatee, moustache)[rng.choice(3, p=[0.75, 0.17, 0.08])]
        length_mm = sample_log_uniform(rng, 1, 45)
        opacity = np.interp(length_mm, [1, 4, 12], [0.1, 0.45, 0.9])
        roots, normals = self._sample_roots(density, GUIDE_COUNT)
        lengths = length_mm * np.interp(roots[:, 1], [-70, -30], [1, 0.35]) * rng.uniform(0.6, 1.2, len(roots))
        guides = self._grow_guides(roots, normals, Growth(lengths, lambda _: DOWN, 0.6, 0.2, 0.25 * length_mm, 4))
        clumping = Clumping(int(np.clip(length_mm, 2, 8)), 2.0, frizz_mm=0.04 * length_mm)
        return [
            self._build_skin_layer(opacity * density, Material.BEARD),
            self._build_clumps(guides, clumping, Material.BEARD),
        ]

    def _crop_hair(self, roots: Array, normals: Array) -> list[PortraitMesh]:
        lengths = self._rng.uniform(1.5, 9) * np.interp(roots[:, 1], [30, 110], [0.5, 1])
        guides = self._grow_guides(roots, normals, Growth(lengths, self._sample_comb(), 1.0, point_count=3))
        return [self._build_clumps(guides, Clumping(taper=0, frizz_mm=0.6), Material.HAIR)]

    def _comb_short(self, roots: Array, normals: Array) -> list[PortraitMesh]:
        rng, top_mm = self._rng, self._rng.uniform(20, 85)
        lengths = np.interp(roots[:, 1], [35, 115], [top_mm * rng.uniform(0.15, 0.8), top_mm]) * rng.uniform(
            0.7, 1.1, len(roots)
        )
        growth = Growth(lengths, self._sample_comb(), rng.uniform(0.1, 1), rng.uniform(0, 0.25), rng.uniform(2, 12))
        return [
            self._build_clumps(self._grow_guides(roots, normals, growth), self._sample_clumping(0.4), Material.HAIR)
        ]

    def _grow_afro(self, roots: Array, normals: Array) -> list[PortraitMesh]:
        rng, length_mm = self._rng, sample_log_uniform(self._rng, 10, 75)
        lengths = (
            length_mm
            * np.interp(roots[:, 1], [-20, 100], [rng.uniform(0.3, 1), 1])
            * rng.uniform(0.85, 1.1, len(roots))
        )
        guides = self._grow_guides(roots, normals, Growth(lengths, lambda _: np.array([0, 0, -1.0]), 3, 0.02, 2, 12))
        clumping = Clumping(
            CLUMP_SIZE + 3, 4.5, -length_mm / 80, rng.uniform(1, 4), rng.uniform(2, 4), rng.uniform(0.8, 2)
        )
        return [self._build_clumps(guides, clumping, Material.HAIR)]

    def _comb_loose(self, roots: Array, normals: Array) -> list[PortraitMesh]:
        rng, parting_x, bottom = self._rng, self._rng.normal(0, 18), self._rng.uniform(-290, -10)
        is_fringe = (rng.random() < 0.3) & (roots[:, 2] > 55) & (np.abs(roots[:, 0]) < 48)
        lengths = np.where(is_fringe, 1.15 * (roots[:, 1] - rng.uniform(48, 80)), 1.2 * (roots[:, 1] - bottom))
        sweep, fringe_sweep = rng.uniform(0.15, 1.1), rng.normal(0, 0.5)

        def comb_sideways(points: Array) -> Array:
            x, y, z = points.T
            sideways = np.sign(x - parting_x) * np.maximum(
                smoothstep(y, 50, 110), smoothstep(z, 30, 60) * (np.abs(x) < 72)
            )
            backward = -sweep * smoothstep(z, -30, 60) * (y > -60) - 0.5 * smoothstep(z, 10, -30) * (y > 60)
            return np.where(is_fringe[:, None], [fringe_sweep, -1, 0.5], np.c_[1.5 * sideways, 0 * y, backward])

        lengths = lengths.clip(min=15) * rng.uniform(rng.uniform(0.6, 0.98), 1, len(roots))
        growth = Growth(lengths, comb_sideways, rng.uniform(0.1, 0.5), 0.55, sample_log_uniform(rng, 5, 28), 22)
        clumping = self._sample_clumping(1.0)
        if rng.random() < 0.1:  # Braids or dreadlocks.
            clumping = Clumping(8, 1.5, 0, 1.5, 7.0, 0.8)
        return [self._build_clumps(self._grow_guides(roots, normals, growth), clumping, Material.HAIR)]

    def _tie_hair(self, roots: Array, normals: Array) -> list[PortraitMesh]:
        rng, elevation = self._rng, self._rng.uniform(-0.8, 1.3)
        outward = np.array([0, np.sin(elevation), -np.cos(elevation)])
        tie = SKULL_CENTRE + (self._person.skull.compute_radii(outward[None])[0] + 5) * outward
        growth = Growth(
            1.15 * np.linalg.norm(tie - roots, axis=1),
            lambda p: 2 * trimesh.unitize(tie - p),
            0.15,
            0,
            rng.uniform(2, 13),
            14,
        )
        meshes = [
            self._build_clumps(
                self._grow_guides(roots, normals, growth), Clumping(9, 3, frizz_mm=rng.uniform(0.1, 0.6)), Material.HAIR
            )
        ]
        directions, t = trimesh.unitize(rng.normal(size=(220, 3))), np.linspace(0, 1, 16)[None, :, None]
        if rng.random() < 0.5:  # A ponytail.
            lengths = rng.uniform(110, 300) * rng.uniform(0.6, 1, len(directions))
            growth = Growth(lengths, lambda _: np.zeros(3), 1, rng.uniform(0.3, 0.9), 20, 16)
            guides = self._grow_guides(
                tie + 7 * directions, outward + 0.3 * directions + [rng.normal(0, 0.2), 0, 0], growth
            )
            guides = (
                guides[0] + rng.uniform(4, 22) * np.sin(2.6 * t) * directions[:, None],
                directions[:, None] + 0 * t,
            )
        else:  # A bun or a puff.
            radius_mm, axes = (
                sample_log_uniform(rng, 22, 62),
                trimesh.unitize(outward + rng.normal(0, 0.5, directions.shape)),
            )
            rotations = Rotation.from_rotvec((2.5 * t * axes[:, None]).reshape(-1, 3))
            offsets = rotations.apply(directions.repeat(t.size, axis=0)).reshape(len(directions), -1, 3)
            guides = (
                tie + radius_mm * (0.6 * outward + offsets * rng.uniform(0.75, 1, (len(directions), 1, 1))),
                offsets,
            )
        return [*meshes, self._build_clumps(guides, self._sample_clumping(0.8)._replace(size=16), Material.HAIR)]

    def _sample_comb(self) -> Comb:
        """Return a flow away from a whorl at the crown, or from a point on the forehead."""
        rng = self._rng
        source = (
            rng.normal([0, 125, -45], [20, 5, 10]) if rng.random() < 0.55 else rng.normal([0, 85, 110], [45, 10, 10])
        )
        noises, disorder = [SmoothNoise.from_rng(rng, (18, 18, 18)) for _ in range(3)], rng.uniform(0, 0.45)
        return lambda p: trimesh.unitize(p - source) + disorder * np.stack([noise(p) for noise in noises], axis=1)

    def _sample_clumping(self, length_scale: float) -> Clumping:
        rng = self._rng
        curl_mm = rng.uniform(2, 9) * length_scale**0.5 * (rng.random() < 0.4)
        frizz_mm = sample_log_uniform(rng, 0.1, 0.6) + curl_mm * rng.uniform(0, 0.2)
        return Clumping(
            CLUMP_SIZE,
            rng.uniform(2.5, 5),
            rng.uniform(-0.3, 0.8),
            curl_mm,
            rng.uniform(1.5, 6) * length_scale,
            frizz_mm,
        )

    def _build_skin_layer(self, opacities: Array, material: Material) -> PortraitMesh:
        head = self._person.head
        positions = head.vertices + 0.25 * head.normals
        return PortraitMesh.from_triangles(positions, head.faces, material, opacities, 0.85, self._canonical)

    def _sample_roots(self, density: Array, count: int) -> tuple[Array, Array]:
        head = self._person.head
        samples = head.sample_points(count, self._rng, head.areas * density[head.faces].mean(axis=1))
        return samples.interpolate_values(head.vertices), trimesh.unitize(samples.interpolate_values(head.normals))

    def _grow_guides(self, roots: Array, normals: Array, growth: Growth) -> tuple[Array, Array]:
        """Return the points of the guides, of shape (guide, point, 3), and the nearest skin normals."""
        steps_mm, comb = growth.lengths_mm[:, None] / (growth.point_count - 1), growth.comb(roots)
        tangents = trimesh.unitize(comb - (comb * normals).sum(axis=1, keepdims=True) * normals)
        directions, points, skin_normals = trimesh.unitize(tangents + growth.lift * normals), [roots], [normals]
        rest_heights = growth.height_mm * self._rng.uniform(0.2, 1, (len(roots), 1))
        for index in range(1, growth.point_count):
            point = points[-1] + steps_mm * directions
            nearest = self._colliders.query(point)[1]
            normals = self._normals[nearest]
            heights = ((point - self._colliders.data[nearest]) * normals).sum(axis=1, keepdims=True)
            point += (np.minimum(rest_heights, 0.45 * index * steps_mm) - heights).clip(min=0) * normals
            force = (growth.comb(point) / (1 + 3 * growth.lift**2) + 2 * growth.gravity * DOWN) * steps_mm / 20
            directions = trimesh.unitize(trimesh.unitize(point - points[-1]) + force)
            points.append(point)
            skin_normals.append(normals)
        return np.stack(points, axis=1), np.stack(skin_normals, axis=1)

    def _build_clumps(self, guides: tuple[Array, Array], clumping: Clumping, material: Material) -> PortraitMesh:
        rng, (points, normals) = self._rng, (values.astype(np.float32)[:, None] for values in guides)
        guide_count, point_count = points.shape[0], points.shape[2]
        t, shape = np.linspace(0, 1, point_count, dtype=np.float32)[:, None], (guide_count, clumping.size, 1, 3)
        offsets = clumping.radius_mm * rng.standard_normal(shape, np.float32)
        offsets = offsets - 0.8 * (offsets * normals).sum(axis=-1, keepdims=True) * normals
        phases = (
            2
            * np.pi
            * (
                clumping.curl_turns * t * rng.uniform(0.8, 1.2, (guide_count, 1, 1, 1))
                + rng.random((guide_count, 1, 1, 3))
            )
        )
        is_flyaway = rng.random((*shape[:3], 1)) < 0.015
        frizz = rng.standard_normal((*shape[:2], point_count, 3), np.float32).cumsum(axis=2) * (1 + 4 * is_flyaway)
        strands = points + offsets * (1 - clumping.taper * t) + clumping.curl_mm * np.sqrt(t) * np.sin(phases)
        strands = strands + clumping.frizz_mm * frizz
        tints = np.exp(rng.normal(0, 0.16, (guide_count, 1, 1, 1)) + rng.normal(0, 0.2, (*shape[:3], 1))) * (
            0.8 + 0.35 * t
        )
        normals, tints = (
            np.broadcast_to(values, strands.shape).reshape(-1, point_count, 3) for values in (normals, tints)
        )
        return PortraitMesh.from_strands(strands.reshape(-1, point_count, 3), normals, material, tints)
