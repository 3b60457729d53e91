"""The table of layers and drop-ins as models: torch's operators around ours."""

import torch

import matchops
from matchops.compat import dcnv4, dkm, mmcv, msda

from .dropins import CLOUDS, DROP_INS, FLOW, LEVELS, MAP, DropIn
from .helpers import Wrapper


class Layer(Wrapper):
    """A layer with weights that are not zero, and one result."""

    def __init__(self, layer, *more):
        super().__init__(layer.eval())
        generator = torch.Generator().manual_seed(0)
        for parameter in layer.parameters():
            torch.nn.init.normal_(parameter, std=0.2, generator=generator)
        self.more = more

    def forward(self, *tensors):
        out = self.function(*tensors, *self.more)
        return out if torch.is_tensor(out) else torch.cat(out, 1)


nn, QUERIES = matchops.nn, [(5, 16), (5, 2, 2), (30, 16)]
LAYERS = {
    "Correlation": DropIn(Layer(nn.Correlation(3, kernel_size=3, padding=1)), [MAP, MAP]),
    "CorrelationTranspose": DropIn(Layer(nn.CorrelationTranspose(3)), [(9, 6, 7), MAP]),
    "LocalCorr": DropIn(
        Layer(nn.LocalCorr(out_dim=3, hidden_blocks=0)), [MAP, MAP, FLOW], learned=1
    ),
    "Splat": DropIn(Layer(nn.Splat(mode="softmax")), [MAP, FLOW, (1, 6, 7)]),
    "Deform2d": DropIn(Layer(nn.Deform2d(16, center_feature_scale=True)), [(6, 7, 16)]),
    "DeformAttention": DropIn(Layer(nn.DeformAttention(16, 2, 2), LEVELS), QUERIES),
    "DeformConv2d": DropIn(Layer(nn.DeformConv2d(MAP[0], 3, 3, padding=1)), [MAP, (18, 6, 7)]),
    "Chamfer": DropIn(Layer(nn.Chamfer()), CLOUDS),
    "ApproxEMD": DropIn(Layer(nn.ApproxEMD()), CLOUDS, onnx=False),
    "EMD": DropIn(Layer(nn.EMD()), [CLOUDS[0]] * 2, onnx=False),
    "dkm.LocalCorr": DropIn(Layer(dkm.LocalCorr(hidden_blocks=0)), [MAP, MAP, FLOW], learned=1),
    "mmcv.ModulatedDeformConv2dPack": DropIn(
        Layer(mmcv.ModulatedDeformConv2dPack(8, 4, 3, 1, 1)), [MAP]
    ),
    "DCNv4": DropIn(Layer(dcnv4.DCNv4(16, remove_center=True)), [(25, 16)]),
    "MSDeformAttn": DropIn(Layer(msda.MSDeformAttn(16, 2, 2), torch.tensor(LEVELS)), QUERIES),
}
MODELS = {f"nn.{name}": layer for name, layer in LAYERS.items()} | DROP_INS
