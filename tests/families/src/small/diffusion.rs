//! The denoisers of diffusion models.

use candle_core::Tensor;

use super::models::*;
use crate::inputs::{BATCH, CPU, noise};
use crate::{Families, family, small};

fn times() -> Tensor {
    Tensor::new(&[0.3f32, 0.8], CPU).expect("it is small")
}

pub fn all() -> Families {
    vec![
        family("flux", |vb| {
            use flux::WithForward;
            let config = flux::model::Config {
                in_channels: 8,
                vec_in_dim: 8,
                context_in_dim: 8,
                hidden_size: 32,
                num_heads: 4,
                depth: 1,
                depth_single_blocks: 1,
                axes_dim: vec![2, 2, 4],
                ..flux::model::Config::schnell()
            };
            let [image, image_places] = [8, 3].map(|size| noise((BATCH, 6, size)));
            let [text, text_places] = [8, 3].map(|size| noise((BATCH, 4, size)));
            flux::model::Flux::new(&config, vb)?.forward(
                &image,
                &image_places,
                &text,
                &text_places,
                &times(),
                &noise((BATCH, 8)),
                None,
            )
        }),
        family("stable_diffusion", |vb| {
            use stable_diffusion::unet_2d::*;
            let block =
                |out_channels, use_cross_attn| BlockConfig { out_channels, use_cross_attn, attention_head_dim: 2 };
            let config = UNet2DConditionModelConfig {
                blocks: vec![block(64, Some(1)), block(64, None)],
                layers_per_block: 1,
                cross_attention_dim: 8,
                ..Default::default()
            };
            UNet2DConditionModel::new(vb, 4, 4, false, config)?.forward(
                &noise((BATCH, 4, 8, 8)),
                10.0,
                &noise((BATCH, 3, 8)),
            )
        }),
        // One sample, since candle-nn is wrong for more.
        family("wuerstchen", |vb| {
            let model = wuerstchen::prior::WPrior::new(4, 16, 8, 8, 2, 2, false, vb)?;
            model.forward(&noise((1, 4, 4, 4)), &times().narrow(0, 0, 1)?, &noise((1, 3, 8)))
        }),
        family("z_image", |vb| {
            let config = small!(
                "in_channels": 4, "n_refiner_layers": 1, "n_kv_heads": 4, "cap_feat_dim": 8, "axes_dims": [2, 2, 4],
                "axes_lens": [64, 16, 16]
            );
            let captions = noise((BATCH, 3, 8));
            let model = z_image::transformer::ZImageTransformer2DModel::new(&config, vb)?;
            model.forward(&noise((BATCH, 4, 1, 4, 4)), &times(), &captions, &noise((BATCH, 3)).ones_like()?)
        }),
    ]
}
