"""Kernels of the portrait renderer: a z-buffer for triangles and line segments, and deferred shading."""

import warp as wp

from h3dnet.runs.kernels import define_kernel

NEAR_DEPTH_MM, NOISE_SIZE = 20.0, 32


@wp.func
def _compute_weights(a: wp.vec3, b: wp.vec3, c: wp.vec3, x: float, y: float, is_line: bool) -> wp.vec3:
    """Return the screen-space barycentric weights of the pixel (`x`, `y`)."""
    u, v = b - a, c - a
    if is_line:
        t = wp.clamp(((x - a[0]) * u[0] + (y - a[1]) * u[1]) / (u[0] * u[0] + u[1] * u[1] + 1e-9), 0.0, 1.0)
        return wp.vec3(1.0 - t, t, 0.0)
    area = u[0] * v[1] - u[1] * v[0]
    second = ((x - a[0]) * v[1] - (y - a[1]) * v[0]) / area
    third = ((y - a[1]) * u[0] - (x - a[0]) * u[1]) / area
    return wp.vec3(1.0 - second - third, second, third)


@wp.func
def _blend_vertices(values: wp.array[wp.vec3], corners: wp.vec3i, weights: wp.vec3) -> wp.vec3:
    return weights[0] * values[corners[0]] + weights[1] * values[corners[1]] + weights[2] * values[corners[2]]


@wp.func
def _sample_noise(noise: wp.array3d[wp.vec4], point: wp.vec3) -> wp.vec4:
    """Interpolate the periodic table `noise` at `point`."""
    x, y, z = int(wp.floor(point[0])), int(wp.floor(point[1])), int(wp.floor(point[2]))
    t, mask, total = point - wp.vec3(float(x), float(y), float(z)), NOISE_SIZE - 1, wp.vec4()
    for i in range(2):
        for j in range(2):
            low = noise[(x + i) & mask, (y + j) & mask, z & mask]
            high = noise[(x + i) & mask, (y + j) & mask, (z + 1) & mask]
            total += wp.abs((float(1 - i) - t[0]) * (float(1 - j) - t[1])) * wp.lerp(low, high, t[2])
    return total


@wp.func
def _read_vector(table: wp.array2d[float], row: int, column: int) -> wp.vec3:
    return wp.vec3(table[row, column], table[row, column + 1], table[row, column + 2])


@wp.func
def _compute_dither(column: int, row: int) -> float:
    """Return a low-discrepancy threshold in [0, 1), against which opacity is tested."""
    return wp.frac(0.7548777 * float(column) + 0.5698403 * float(row))


@define_kernel(None)
def rasterise_primitives(
    start: int,
    screen: wp.array[wp.vec3],
    opacities: wp.array[float],
    primitives: wp.array[wp.vec3i],
    line_width: int,
    depths: wp.array2d[float],
    indices: wp.array2d[int],
) -> None:
    """Write the nearest depth and its primitive's index per pixel. `screen` holds each vertex's x, y and depth."""
    n = start + wp.tid()
    corners, size = primitives[n], depths.shape[0]
    a, b, c = screen[corners[0]], screen[corners[1]], screen[corners[2]]
    low, high = wp.min(wp.min(a, b), c), wp.max(wp.max(a, b), c)
    if low[2] < NEAR_DEPTH_MM or wp.min(high[0], high[1]) < 0.0 or wp.max(low[0], low[1]) > float(size):
        return
    if corners[1] == corners[2]:
        step_count = int(wp.max(high[0] - low[0], high[1] - low[1])) + 1
        for step in range(step_count):
            point = wp.lerp(a, b, float(step) / float(step_count))
            left, top = int(point[0] + 1.0 - 0.5 * float(line_width)), int(point[1] + 1.0 - 0.5 * float(line_width))
            for row in range(wp.max(top, 0), wp.min(top + line_width, size)):
                for column in range(wp.max(left, 0), wp.min(left + line_width, size)):
                    if point[2] < depths[row, column]:
                        depths[row, column] = point[2]
                        indices[row, column] = n
        return
    corner_opacities = wp.vec3(opacities[corners[0]], opacities[corners[1]], opacities[corners[2]])
    for row in range(wp.max(int(wp.ceil(low[1])), 0), wp.min(int(high[1]) + 1, size)):
        for column in range(wp.max(int(wp.ceil(low[0])), 0), wp.min(int(high[0]) + 1, size)):
            weights = _compute_weights(a, b, c, float(column), float(row), False)
            if weights[0] >= -1e-4 and weights[1] >= -1e-4 and weights[2] >= -1e-4:
                depth = wp.dot(weights, wp.vec3(a[2], b[2], c[2]))
                if depth < depths[row, column] and wp.dot(weights, corner_opacities) > _compute_dither(column, row):
                    depths[row, column] = depth
                    indices[row, column] = n


@define_kernel(None)
def compute_visibility(
    start: int, screen: wp.array[wp.vec3], depths: wp.array2d[float], radius: float, visibility: wp.array[float]
) -> None:
    """Write each vertex's visibility in the shadow map `depths`, filtered over a disc of `radius` pixels."""
    n = start + wp.tid()
    point, total, limit = screen[n], float(0), depths.shape[0] - 1
    for tap in range(8):
        angle, distance = 2.4 * float(tap), radius * wp.sqrt((float(tap) + 0.5) / 8.0)
        column = wp.clamp(int(point[0] + 0.5 + distance * wp.cos(angle)), 0, limit)
        row = wp.clamp(int(point[1] + 0.5 + distance * wp.sin(angle)), 0, limit)
        total += wp.smoothstep(-8.0, -1.0, depths[row, column] + 2.0 * distance - point[2])
    visibility[n] = total / 8.0


@define_kernel(None)
def shade_pixels(
    start: int,
    indices: wp.array2d[int],
    screen: wp.array[wp.vec3],
    primitives: wp.array[wp.vec3i],
    material_indices: wp.array[int],
    positions: wp.array[wp.vec3],
    normals: wp.array[wp.vec3],
    canonical: wp.array[wp.vec3],
    tints: wp.array[wp.vec3],
    ambient: wp.array[wp.vec3],
    shadows: wp.array[wp.vec3],
    materials: wp.array2d[float],
    noise: wp.array3d[wp.vec4],
    lights: wp.array2d[float],
    eye: wp.vec3,
    outputs: wp.array3d[wp.vec3],
    parts: wp.array2d[int],
) -> None:
    """Write radiance, canonical coordinates and normals to `outputs`.

    `materials` has the columns of MaterialParameters. `lights` has a direction and a colour per row, and `shadows`
    the visibility of the three lights per vertex.
    """
    row, column = (start + wp.tid()) // indices.shape[1], (start + wp.tid()) % indices.shape[1]
    if indices[row, column] < 0:
        return
    corners, m = primitives[indices[row, column]], material_indices[indices[row, column]]
    a, b, c, is_line = screen[corners[0]], screen[corners[1]], screen[corners[2]], corners[1] == corners[2]
    weights = _compute_weights(a, b, c, float(column), float(row), is_line)
    point, normal = (
        _blend_vertices(positions, corners, weights),
        wp.normalize(_blend_vertices(normals, corners, weights)),
    )
    to_eye = wp.normalize(eye - point)
    if not is_line and wp.dot(normal, to_eye) < -0.3:
        normal = -normal
    outputs[1, row, column] = _blend_vertices(canonical, corners, weights)
    outputs[2, row, column] = normal
    parts[row, column] = int(materials[m, 0])

    pattern = _sample_noise(noise, wp.cw_mul(point, _read_vector(materials, m, 7)))[3]
    pattern = wp.smoothstep(materials[m, 10], materials[m, 11], pattern)
    albedo = wp.lerp(_read_vector(materials, m, 1), _read_vector(materials, m, 4), pattern)
    grain = wp.max(1.0 + materials[m, 12] * _sample_noise(noise, 0.8 * point)[3], 0.0)
    albedo = grain * wp.cw_mul(albedo, _blend_vertices(tints, corners, weights))
    if materials[m, 13] > 0.0:
        bump = _sample_noise(noise, wp.cw_mul(point, _read_vector(materials, m, 14)))
        normal = wp.normalize(normal + materials[m, 13] * wp.vec3(bump[0], bump[1], bump[2]))
    tangent = wp.normalize(positions[corners[1]] - positions[corners[0]])
    irradiance, shadow = _blend_vertices(ambient, corners, weights), _blend_vertices(shadows, corners, weights)
    fresnel = 1.0 - wp.abs(wp.dot(normal, to_eye))
    highlights = materials[m, 17] * (0.1 + 2.0 * fresnel * fresnel * fresnel) * irradiance
    for light in range(3):
        direction, colour = _read_vector(lights, light, 0), _read_vector(lights, light, 3)
        cosine, half = wp.dot(normal, direction), wp.normalize(direction + to_eye)
        diffuse, alignment = shadow[light] * wp.max(cosine, 0.0), wp.max(wp.dot(normal, half), 0.0)
        if is_line:  # The strand model of Kajiya and Kay (1989).
            diffuse = shadow[light] * wp.max(0.35 + 0.6 * cosine, 0.0)
            alignment = wp.sqrt(wp.max(1.0 - wp.dot(tangent, half) * wp.dot(tangent, half), 0.0))
        glow = materials[m, 19] * wp.max(cosine + 0.4, 0.0) * (1.0 - diffuse)
        irradiance += wp.cw_mul(colour, wp.vec3(diffuse) + glow * wp.vec3(0.25, 0.1, 0.07))
        highlights += materials[m, 17] * wp.min(3.0 * diffuse, 1.0) * wp.pow(alignment, materials[m, 18]) * colour
    outputs[0, row, column] = wp.cw_mul(albedo, irradiance) + highlights
