"""The shape model of IDR and H3D-Net: one MLP and its latent code."""

from torch import Tensor

from h3dnet.fields.mlp import SdfMlp
from h3dnet.prior.shape_model import Points, ShapeModel, ViewIndices


class MlpHead(ShapeModel):
    def __init__(self, network: SdfMlp, settings: ShapeModel.Settings) -> None:
        super().__init__(network, settings, network.size.code)
        self.feature_count = network.size.features

    def distances(self, points: Points, views: ViewIndices = None) -> Tensor:
        return self.network.distances(points, self.latents)

    def compute_sdf_and_features(self, points: Points) -> tuple[Tensor, Tensor]:
        return self.network(points, self.latents)
