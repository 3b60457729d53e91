"""A tiny model of each family in transformers that has deformable attention."""

from dataclasses import dataclass, field

import pytest
import torch
import transformers

WIDTH = 32
SMALL = {"hidden_size": WIDTH, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT = SMALL | {"intermediate_size": WIDTH, "vocab_size": 1100}
TOKENS = torch.tensor([[101, 7, 1012, 9, 1012, 102]] * 2)


def resnet(*stages):
    sizes = {"embedding_size": 8, "hidden_sizes": [8, 16, 24, 32], "depths": [1] * 4}
    return {"model_type": "resnet", "layer_type": "basic", "out_indices": list(stages), **sizes}


def swin(*stages):
    sizes = {"embed_dim": 8, "depths": [1] * 4, "num_heads": [1] * 4, "window_size": 2}
    return {"model_type": "swin", "image_size": 64, "out_indices": list(stages), **sizes}


def vit(kind, **more):
    sizes = {"image_size": 64, "patch_size": 8, "num_windows": 4, "out_indices": [1]}
    return {"model_type": kind, **SMALL, **sizes, **more}


DECODER = {"d_model": WIDTH, "decoder_layers": 1, "decoder_ffn_dim": WIDTH, "num_queries": 7}
DETR = DECODER | {"encoder_layers": 1, "encoder_ffn_dim": WIDTH, "backbone_config": resnet(2, 3, 4)}
RT_DETR = DETR | {
    "encoder_hidden_dim": WIDTH,
    "encoder_in_channels": [16, 24, 32],
    "decoder_in_channels": [WIDTH] * 3,
}
D_FINE = RT_DETR | {"decoder_n_points": [3, 6, 3]}
GROUNDING = DETR | {"backbone_config": swin(2, 3, 4), "text_config": {"model_type": "bert", **TEXT}}
MASKS = {
    **dict.fromkeys(["hidden_dim", "encoder_feedforward_dim", "dim_feedforward"], WIDTH),
    **{"encoder_layers": 1, "decoder_layers": 2, "num_queries": 7},
    "backbone_config": resnet(1, 2, 3, 4),
}
OMDET = {
    "backbone_config": swin(2, 3, 4),
    "text_config": {"model_type": "clip_text_model", **TEXT, "hidden_size": 16},
    **{"encoder_in_channels": [16, 32, 64], "vision_features_channels": [WIDTH] * 3},
    **dict.fromkeys(["encoder_hidden_dim", "decoder_hidden_dim"], WIDTH),
    **dict.fromkeys(["text_projection_in_dim", "text_projection_out_dim", "class_embed_dim"], 16),
    **{"decoder_num_layers": 1, "num_queries": 7, "image_size": 64},
    "apply_layernorm_after_vision_backbone": False,
}
OMDET_INPUTS = {
    **dict.fromkeys(["classes_input_ids", "tasks_input_ids"], TOKENS),
    **dict.fromkeys(["classes_attention_mask", "tasks_attention_mask"], torch.ones_like(TOKENS)),
    "classes_structure": torch.tensor([1, 1]),
}


@dataclass(frozen=True)
class Family:
    model: str
    config: dict
    inputs: dict = field(default_factory=dict)  # beside two images

    def build(self, **changes):
        if not hasattr(transformers, self.model):
            pytest.skip(f"this transformers has no {self.model}")
        cls = getattr(transformers, self.model)
        model = cls(cls.config_class(**self.config | changes)).eval()
        # As they start, scores tie and points lie on cells, so rounding would decide much.
        for parameter in model.parameters():
            parameter.data += 0.05 * torch.randn_like(parameter)
        return model

    def call(self, model, images):
        like = {True: images, False: images.device}
        return model(
            images, **{name: t.to(like[t.is_floating_point()]) for name, t in self.inputs.items()}
        )


FAMILIES = {
    "deformable_detr": Family("DeformableDetrModel", DETR),
    "grounding_dino": Family("GroundingDinoModel", GROUNDING, {"input_ids": TOKENS}),
    "mm_grounding_dino": Family("MMGroundingDinoModel", GROUNDING, {"input_ids": TOKENS}),
    "rt_detr": Family("RTDetrModel", RT_DETR),
    "rf_detr": Family("RfDetrModel", DECODER | {"backbone_config": vit("rf_detr_dinov2")}),
    "lw_detr": Family(
        "LwDetrModel",
        DECODER | {"backbone_config": vit("lw_detr_vit"), "projector_scale_factors": [1.0]},
    ),
    "omdet_turbo": Family("OmDetTurboForObjectDetection", OMDET, OMDET_INPUTS),
    "pp_doclayout_v2": Family("PPDocLayoutV2Model", RT_DETR),
    "pp_doclayout_v3": Family(
        "PPDocLayoutV3Model", RT_DETR | {"backbone_config": resnet(1, 2, 3, 4), "x4_feat_dim": 8}
    ),
    "pp_doclayout_v4": Family("PPDocLayoutV4Model", RT_DETR),
    "mask2former": Family(
        "Mask2FormerModel", MASKS | {"feature_size": WIDTH, "mask_feature_size": WIDTH}
    ),
    "oneformer": Family(
        "OneFormerModel",
        MASKS | {"conv_dim": WIDTH, "mask_dim": WIDTH, "task_seq_len": 6},
        {"task_inputs": TOKENS / 100},
    ),
    "rt_detr_v2": Family("RTDetrV2Model", RT_DETR),
    "d_fine": Family("DFineModel", D_FINE),
    "deimv2": Family("Deimv2Model", D_FINE),
}
