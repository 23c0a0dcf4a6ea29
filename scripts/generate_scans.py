"""Generate synthetic raw scans for `h3dnet pretrain scans=`: remeshed, with holes, noise and a random pose.

python scripts/generate_scans.py FACEKIT OUT --count 200
"""

import argparse
from pathlib import Path

import numpy as np
from scan_artefacts import simulate_raw_scan
from tqdm import trange

from h3dnet.io.meshes import MESH_SUFFIXES, write_mesh
from h3dnet.synthetic.bodies import sample_bodies
from h3dnet.synthetic.facekit import load_facekit
from h3dnet.synthetic.population import Population

SEED = 7
CELL_SIZE_RANGE_MM = (3.0, 4.0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("facekit", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--count", type=int, default=200)
    options = parser.parse_args()

    bodies = sample_bodies(options.count, np.random.default_rng(SEED))
    population = Population(load_facekit(options.facekit), bodies, SEED)
    for index in trange(options.count, disable=None):
        rng, suffix = np.random.default_rng([SEED, index, 2]), sorted(MESH_SUFFIXES)[index % len(MESH_SUFFIXES)]
        write_mesh(
            options.out / f"{index}{suffix}",
            simulate_raw_scan(population[index].build_mesh(rng.uniform(*CELL_SIZE_RANGE_MM)), rng),
        )


if __name__ == "__main__":
    main()
