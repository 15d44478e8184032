//! Models of images. Where a config's fields are private, it is the smallest preset.

use std::sync::Arc;

use candle_core::{IndexOp, Module};

use super::models::*;
use crate::inputs::images;
use crate::{Families, family, small};

pub fn all() -> Families {
    vec![
        family("beit", |vb| beit::BeitVisionTransformer::new(vb, 1, 16, 2)?.forward(&images(384).i(..1)?)),
        family("convmixer", |vb| convmixer::c1024_20(10, vb)?.forward(&images(28).i(..1)?)),
        family("convnext", |vb| convnext::convnext(&convnext::Config::atto(), 10, vb)?.forward(&images(32))),
        family("depth_anything_v2", |vb| {
            use depth_anything_v2::*;
            let backbone = Arc::new(dinov2::DinoVisionTransformer::new(vb.pp("pretrained"), 4, 16, 2)?);
            let config = DepthAnythingV2Config::new([8; 4], 16, 8, false, false, vec![0, 1, 2, 3], 518, 37);
            DepthAnythingV2::new(backbone, config, vb)?.forward(&images(518).i(..1)?)
        }),
        family("dinov2", |vb| dinov2::DinoVisionTransformer::new(vb, 1, 16, 2)?.forward(&images(518).i(..1)?)),
        family("dinov2reg4", |vb| dinov2reg4::DinoVisionTransformer::new(vb, 1, 16, 2)?.forward(&images(518).i(..1)?)),
        family("efficientnet", |vb| {
            efficientnet::EfficientNet::new(vb, efficientnet::MBConvConfig::b0(), 10)?.forward(&images(32))
        }),
        family("efficientvit", |vb| {
            efficientvit::efficientvit(&efficientvit::Config::m0(), 10, vb)?.forward(&images(224).i(..1)?)
        }),
        family("eva2", |vb| eva2::EVA2VisionTransformer::new(vb, 1, 64, 1)?.forward(&images(448).i(..1)?)),
        family("mobilenetv4", |vb| {
            mobilenetv4::mobilenetv4(&mobilenetv4::Config::small(), 10, vb)?.forward(&images(32))
        }),
        family("mobileone", |vb| mobileone::mobileone(&mobileone::Config::s1(), 10, vb)?.forward(&images(32))),
        family("repvgg", |vb| repvgg::repvgg(&repvgg::Config::a0(), 10, vb)?.forward(&images(32))),
        family("resnet", |vb| resnet::resnet18(10, vb)?.forward(&images(32))),
        // One sample, since candle-nn is wrong for more.
        family("segformer", |vb| {
            let config = small!(
                "num_encoder_blocks": 2, "depths": [1, 1], "sr_ratios": [2, 1], "hidden_sizes": [8, 16],
                "patch_sizes": [7, 3], "strides": [4, 2], "mlp_ratios": [2, 2], "num_attention_heads": [1, 2],
                "decoder_hidden_size": 16
            );
            segformer::SemanticSegmentationModel::new(&config, 3, vb)?.forward(&images(32).i(..1)?)
        }),
        family("segment_anything", |vb| {
            use segment_anything::image_encoder::ImageEncoderViT;
            ImageEncoderViT::new(16, 4, 3, 16, 2, 2, 8, true, true, true, 2, &[1], vb)?.forward(&images(16).i(..1)?)
        }),
        family("vit", |vb| vit::Model::new(&small!(), 10, vb)?.forward(&images(16))),
    ]
}
