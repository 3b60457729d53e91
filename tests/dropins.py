"""The table of drop-ins, with what their originals' sources say of names and dtypes."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from matchops.compat import (
    chamfer,
    dcnv4,
    deformops,
    dkm,
    dsr,
    emd,
    flownet2,
    igev,
    knn_cuda,
    mmcv,
    msda,
    pointnet2,
    pytorch3d,
    raft,
    raft_stereo,
    roma,
    simple_knn,
    softsplat,
)
from matchops.compat import spatial_correlation_sampler as sampler

# All that an original's file defines for its users. Its code for compiling and tuning is left out.
NAMES = {
    chamfer: "chamfer_3DDist chamfer_3DFunction ChamferFunction ChamferDistanceL1 "
    "ChamferDistanceL1_PM ChamferDistanceL2 ChamferDistanceL2_split",
    dcnv4: "CenterFeatureScaleModule DCNv3Function DCNv4 DCNv4Function FlashDeformAttn "
    "FlashDeformAttnFunction dcnv3_core_pytorch",
    deformops: "backward forward reference setup_context",
    dkm: "FunctionCorrelation FunctionCorrelationTranspose LocalCorr ModuleCorrelation "
    "ModuleCorrelationTranspose",
    dsr: "Forward_Warp_Cupy",
    emd: "EMD EarthMoverDistanceFunction earth_mover_distance MatchCostFunction "
    "NNDistanceFunction match_cost nn_distance emdFunction emdModule",
    flownet2: "Correlation CorrelationFunction",
    msda: "MSDeformAttn MSDeformAttnFunction ms_deform_attn_core_pytorch",
    mmcv: "Correlation CorrelationFunction DeformConv2d DeformConv2dFunction DeformConv2dPack "
    "deform_conv2d ModulatedDeformConv2d ModulatedDeformConv2dFunction ModulatedDeformConv2dPack "
    "modulated_deform_conv2d MultiScaleDeformableAttention MultiScaleDeformableAttnFunction "
    "multi_scale_deformable_attn_pytorch BallQuery ball_query ChamferDistanceFunction "
    "chamfer_distance FurthestPointSampling FurthestPointSamplingWithDist furthest_point_sample "
    "furthest_point_sample_with_dist GatherPoints gather_points GroupingOperation "
    "grouping_operation KNN knn ThreeInterpolate three_interpolate ThreeNN three_nn",
    knn_cuda: "KNN",
    pointnet2: "BallQuery FurthestPointSampling GatherOperation GroupAll GroupingOperation "
    "PointnetFPModule PointnetSAModule PointnetSAModuleMSG QueryAndGroup ThreeInterpolate ThreeNN "
    "_PointnetSAModuleBase ball_query build_shared_mlp furthest_point_sample gather_operation "
    "grouping_operation three_interpolate three_nn",
    pytorch3d: "_KNN ball_query chamfer_distance knn_gather knn_points sample_farthest_points",
    simple_knn: "distCUDA2",
    raft: "AlternateCorrBlock CorrBlock",
    raft_stereo: "AlternateCorrBlock CorrBlock1D CorrBlockFast1D CorrSampler "
    "PytorchAlternateCorrBlock1D",
    igev: "Combined_Geo_Encoding_Volume build_gwc_volume groupwise_correlation",
    roma: "local_correlation",
    softsplat: "FunctionSoftsplat ModuleSoftsplat softsplat softsplat_func",
    sampler: "SpatialCorrelationSampler SpatialCorrelationSamplerFunction "
    "spatial_correlation_sample",
}


@dataclass(frozen=True)
class DropIn:
    call: Callable  # of tensors alone
    shapes: list[tuple[int, ...]]  # of a sample
    # The result's dtype is that of the first tensor, except:
    widens: bool = False  # it is always float32
    widens_under_autocast: bool = False
    casts: bool = False  # whether autocast lowers the precision of float32 tensors
    learned: int | None = None  # how many of the first tensors get gradients, if not all
    onnx: bool = True

    def inputs(self, device="cpu", dtype=torch.float32, batch=2):
        return [torch.rand(batch, *shape).to(device, dtype) for shape in self.shapes]


MAP, FLOW, CLOUDS = (8, 6, 7), (2, 6, 7), [(9, 3), (12, 3)]
LEVELS, DCN = [(4, 6), (2, 3)], (3, 3, 1, 1, 1, 1, 1, 1, 2, 4, 1.0)
ATTENTION = [(30, 2, 8), (5, 2, 2, 3, 2), (5, 2, 2, 3)]
DCNV3, DCNV4 = [(6, 7, 8), (6, 7, 36), (6, 7, 18)], [(6, 7, 8), (6, 7, 56)]

DROP_INS = {
    "spatial_correlation_sample": DropIn(
        lambda a, b: sampler.spatial_correlation_sample(a, b, 1, 3), [MAP, MAP]
    ),
    "SpatialCorrelationSamplerFunction": DropIn(
        lambda a, b: sampler.SpatialCorrelationSamplerFunction.apply(a, b, 3, 3, 2), [MAP, MAP]
    ),
    "FunctionCorrelation": DropIn(dkm.FunctionCorrelation, [MAP, MAP]),
    "FunctionCorrelationTranspose": DropIn(dkm.FunctionCorrelationTranspose, [(81, 6, 7), MAP]),
    "flownet2.Correlation": DropIn(flownet2.Correlation(2, 3, 2, 1, 2), [MAP, MAP]),
    "flownet2.CorrelationFunction": DropIn(
        lambda a, b: flownet2.CorrelationFunction.apply(a, b, 1, 1, 1, 1, 1, 1), [MAP, MAP]
    ),
    "CorrBlock": DropIn(
        lambda a, b, at: raft.CorrBlock(a, b, 2, 1)(5 * at), [MAP, MAP, FLOW], True, casts=True
    ),
    "AlternateCorrBlock": DropIn(
        lambda a, b, at: raft.AlternateCorrBlock(a, b, 2, 1)(5 * at), [MAP, MAP, FLOW], True
    ),
    "CorrBlock1D": DropIn(
        lambda a, b, at: raft_stereo.CorrBlock1D(a, b, 2, 1)(5 * at),
        [MAP, MAP, FLOW],
        True,
        casts=True,
    ),
    "PytorchAlternateCorrBlock1D": DropIn(
        lambda a, b, at: raft_stereo.PytorchAlternateCorrBlock1D(a, b, 2, 1)(5 * at),
        [MAP, MAP, FLOW],
        True,
    ),
    "CorrSampler": DropIn(
        lambda rows, at: raft_stereo.CorrSampler.apply(rows, 5 * at, 1),
        [(6, 7, 9), FLOW],
        learned=1,
    ),
    "build_gwc_volume": DropIn(lambda a, b: igev.build_gwc_volume(a, b, 3, 2), [MAP, MAP]),
    "Combined_Geo_Encoding_Volume": DropIn(
        lambda a, b, geo, at: igev.Combined_Geo_Encoding_Volume(a, b, geo, 2, 1)(3 * at, 6 * at),
        [MAP, MAP, (3, 5, 6, 7), (1, 6, 7)],
        True,
        casts=True,
    ),
    "local_correlation-border": DropIn(
        lambda a, b, at: roma.local_correlation(a, b, 1, at, padding_mode="border"),
        [MAP, MAP, FLOW],
        learned=1,
    ),
    "local_correlation": DropIn(
        lambda a, b, at: roma.local_correlation(a, b, 1, at), [MAP, MAP, FLOW], learned=1
    ),
    "local_correlation-custom": DropIn(
        lambda a, b, at: roma.local_correlation(a, b, 1, at, use_custom_corr=True),
        [MAP, MAP, FLOW],
        widens=True,
        learned=1,
    ),
    "DCNv4Function": DropIn(lambda *t: dcnv4.DCNv4Function.apply(*t, *DCN, 256, 0), DCNV4),
    "DCNv3Function": DropIn(lambda *t: dcnv4.DCNv3Function.apply(*t, *DCN, 256, 0), DCNV3),
    "dcnv3_core_pytorch": DropIn(
        lambda *t: dcnv4.dcnv3_core_pytorch(*t, *DCN, 0), DCNV3, widens_under_autocast=True
    ),
    "deformops.forward": DropIn(lambda *t: deformops.forward(*t, *DCN, 256, False, True), DCNV4),
    "FlashDeformAttnFunction": DropIn(
        lambda v, packed: dcnv4.FlashDeformAttnFunction.apply(v, LEVELS, None, packed, 64, 3),
        [ATTENTION[0], (5, 2, 18)],
    ),
    "MSDeformAttnFunction": DropIn(
        lambda v, *points: msda.MSDeformAttnFunction.apply(v, LEVELS, None, *points, 64), ATTENTION
    ),
    "ms_deform_attn_core_pytorch": DropIn(
        lambda v, *points: msda.ms_deform_attn_core_pytorch(v, LEVELS, *points),
        ATTENTION,
        widens_under_autocast=True,
    ),
    "mmcv.MultiScaleDeformableAttnFunction": DropIn(
        lambda v, *points: mmcv.MultiScaleDeformableAttnFunction.apply(
            v, LEVELS, None, *points, 64
        ),
        ATTENTION,
    ),
    "mmcv.chamfer_distance": DropIn(lambda *t: mmcv.chamfer_distance(*t)[0], CLOUDS),
    "softsplat": DropIn(
        lambda *t: softsplat.softsplat(*t, "soft"),
        [MAP, FLOW, (1, 6, 7)],
        widens_under_autocast=True,
    ),
    "softsplat_func": DropIn(
        softsplat.softsplat_func.apply, [MAP, FLOW], widens_under_autocast=True
    ),
    "ModuleSoftsplat": DropIn(
        softsplat.ModuleSoftsplat("linear"), [MAP, FLOW, (1, 6, 7)], widens_under_autocast=True
    ),
    "Forward_Warp_Cupy": DropIn(
        dsr.Forward_Warp_Cupy.apply, [(2, 4, 5, 6), (3, 4, 5, 6), (4, 5, 6)]
    ),
    "EMD": DropIn(emd.EMD(), CLOUDS, widens=True, onnx=False),
    "EarthMoverDistanceFunction": DropIn(
        emd.EarthMoverDistanceFunction.apply, CLOUDS, widens=True, onnx=False
    ),
    "match_cost": DropIn(emd.match_cost, CLOUDS, widens=True, onnx=False),
    "nn_distance": DropIn(lambda *t: emd.nn_distance(*t)[1], CLOUDS, widens=True),
    "emdModule": DropIn(
        lambda *t: emd.emdModule()(*t, 0.005, 50)[0], [CLOUDS[0]] * 2, widens=True, onnx=False
    ),
    "chamfer_3DDist": DropIn(lambda *t: chamfer.chamfer_3DDist()(*t)[0], CLOUDS, widens=True),
    "chamfer_3DFunction": DropIn(
        lambda *t: chamfer.chamfer_3DFunction.apply(*t)[1], CLOUDS, widens=True
    ),
    "ChamferFunction": DropIn(lambda *t: chamfer.ChamferFunction.apply(*t)[1], CLOUDS, widens=True),
    "ChamferDistanceL1": DropIn(chamfer.ChamferDistanceL1(), CLOUDS, widens=True),
    "QueryAndGroup": DropIn(pointnet2.QueryAndGroup(0.5, 4), [*CLOUDS, (5, 9)]),
    "gather_operation": DropIn(
        lambda f, xyz: pointnet2.gather_operation(f, pointnet2.furthest_point_sample(xyz, 4)),
        [(5, 9), CLOUDS[0]],
        learned=1,
    ),
    "three_interpolate": DropIn(
        lambda f, w, *t: pointnet2.three_interpolate(f, pointnet2.three_nn(*t)[1], w),
        [(5, 12), (9, 3), *CLOUDS],
        learned=2,
    ),
    "knn_points": DropIn(lambda *t: pytorch3d.knn_points(*t, K=3).dists, CLOUDS, widens=True),
    "knn_points-L1": DropIn(
        lambda *t: pytorch3d.knn_points(*t, norm=1, K=3).dists, CLOUDS, widens=True
    ),
    "knn_gather": DropIn(
        lambda y, x: pytorch3d.knn_points(x, y, K=3, return_nn=True).knn, CLOUDS, learned=1
    ),
    "ball_query": DropIn(
        lambda *t: pytorch3d.ball_query(*t, K=4, radius=0.5).dists, CLOUDS, widens=True
    ),
    "sample_farthest_points": DropIn(
        lambda x: pytorch3d.sample_farthest_points(x, K=4)[0], CLOUDS[:1], widens=True
    ),
    "chamfer_distance": DropIn(
        lambda x, y, a, b: sum(pytorch3d.chamfer_distance(x, y, None, None, a, b, None, None)),
        2 * CLOUDS,
        widens=True,
    ),
}
