//! Models of images and text.

use candle_core::{DType, IndexOp, Module, Result, Tensor};
use candle_nn::VarBuilder;
use serde_json::{Value, json};

use super::models::*;
use crate::inputs::{CPU, fields, ids, images, noise, parse};
use crate::{Families, family, small};

fn both(text: Value, vision: Value) -> Value {
    fields(json!({"text_config": fields(text), "vision_config": fields(vision)}))
}

fn clip_vision() -> clip::vision_model::ClipVisionConfig {
    clip::vision_model::ClipVisionConfig {
        embed_dim: 32,
        intermediate_size: 48,
        num_hidden_layers: 2,
        num_attention_heads: 4,
        projection_dim: 16,
        image_size: 16,
        patch_size: 4,
        ..clip::vision_model::ClipVisionConfig::vit_base_patch32()
    }
}

/// CLIP draws one that isn't a weight, unless its builder has it.
fn ask_for_class_token(vb: &VarBuilder) -> Result<()> {
    vb.get(32, "vision_model.embeddings.class_embedding").map(drop)
}

pub fn all() -> Families {
    vec![
        family("blip", |vb| {
            let mut config = both(json!({"encoder_hidden_size": 32, "is_decoder": true}), json!({}));
            config["image_text_hidden_size"] = 16.into();
            let mut model = blip::BlipForConditionalGeneration::new(&parse(config)?, vb)?;
            let seen = model.vision_model().forward(&images(16).i(..1)?)?;
            model.text_decoder().forward(&ids().i(..1)?, &seen)
        }),
        family("chinese_clip", |vb| {
            use chinese_clip::{text_model::ChineseClipTextConfig, vision_model::ChineseClipVisionConfig, *};
            let mut config = ChineseClipConfig::clip_vit_base_patch16();
            config.text_config = ChineseClipTextConfig {
                vocab_size: 32,
                hidden_size: 32,
                num_hidden_layers: 2,
                num_attention_heads: 4,
                intermediate_size: 48,
                ..config.text_config
            };
            config.vision_config = ChineseClipVisionConfig {
                hidden_size: 32,
                num_hidden_layers: 2,
                num_attention_heads: 4,
                intermediate_size: 48,
                image_size: 16,
                patch_size: 4,
                ..config.vision_config
            };
            ask_for_class_token(&vb)?;
            Ok(ChineseClipModel::new(vb, &config)?.forward(&images(16), &ids(), None, None)?.0)
        }),
        family("clip", |vb| {
            let mut config = clip::ClipConfig::vit_base_patch32();
            config.text_config = clip::text_model::ClipTextConfig {
                vocab_size: 32,
                embed_dim: 32,
                intermediate_size: 48,
                num_hidden_layers: 2,
                num_attention_heads: 4,
                projection_dim: 16,
                ..config.text_config
            };
            config.vision_config = clip_vision();
            ask_for_class_token(&vb)?;
            Ok(clip::ClipModel::new(vb, &config)?.forward(&images(16), &ids())?.0)
        }),
        family("colpali", |vb| {
            colpali::Model::new(&parse(both(json!({}), json!({})))?, vb)?.forward_images(&images(16), &ids())
        }),
        family("llava", |vb| {
            let config: llava::config::LLaVAConfig = small!(
                "architectures": [], "image_crop_resolution": 16, "image_grid_pinpoints": [],
                "image_split_resolution": 16,
                "mm_hidden_size": 32, "mm_projector_type": "mlp2x_gelu", "mm_use_im_start_end": false,
                "mm_vision_select_feature": "patch", "mm_vision_select_layer": -2, "model_type": "llava",
                "torch_dtype": "float32"
            );
            let mut cache = llama::Cache::new(true, DType::F32, &config.to_llama_config(), CPU)?;
            ask_for_class_token(&vb.pp("model.vision_tower.vision_tower"))?;
            let model = llava::LLaVA::load(vb, &config, Some(clip_vision()))?;
            let embedded = Tensor::cat(&[model.encode_images(&images(16))?, model.llama.embed(&ids())?], 1)?;
            model.forward(&embedded, 0, &mut cache)
        }),
        family("moondream", |vb| {
            let config = small!(
                "image_embedding_dim": 1152, "model_dim": 32, "hidden_features": 48, "embed_len": 4, "embed_dim": 1152,
                "num_blocks": 2, "act": "gelu"
            );
            moondream::VisionEncoder::new(&config, vb)?.forward(&images(28).i(..1)?)
        }),
        family("openclip", |vb| {
            let config = openclip::text_model::Config {
                vocab_size: 32,
                embed_dim: 32,
                intermediate_size: 48,
                num_hidden_layers: 2,
                num_attention_heads: 4,
                ..openclip::text_model::Config::vit_base_patch32()
            };
            Module::forward(&openclip::text_model::OpenClipTextTransformer::new(vb, &config)?, &ids())
        }),
        family("paddleocr_vl", |vb| {
            let config = small!(
                "layer_norm_eps": null, "vision_config": fields(json!({})), "image_token_id": 2,
                "rope_scaling": {"mrope_section": [2, 1, 1]}
            );
            let prompt = Tensor::new(&[[5u32, 2, 2, 2, 2, 7, 9]], CPU)?;
            let grid = Tensor::new(&[[1u32, 4, 4]], CPU)?;
            paddleocr_vl::PaddleOCRVLModel::new(&config, vb)?.forward(
                &prompt,
                Some(&images(16).i(..1)?),
                Some(&grid),
                0,
            )
        }),
        family("paligemma", |vb| {
            paligemma::Model::new(&parse(both(json!({}), json!({})))?, vb)?.setup(&images(16), &ids())
        }),
        family("pixtral", |vb| pixtral::vision_model::Model::new(&small!(), vb)?.forward(&images(16).i(..1)?)),
        family("qwen3_vl", |vb| {
            let vision = json!({
                "depth": 2, "out_hidden_size": 32, "num_position_embeddings": 16, "deepstack_visual_indexes": [0]
            });
            let mut config = both(json!({}), vision);
            for (key, id) in
                [("image_token_id", 2), ("video_token_id", 1), ("vision_start_token_id", 3), ("vision_end_token_id", 4)]
            {
                config[key] = id.into();
            }
            let prompt = Tensor::new(&[[3u32, 2, 2, 2, 2, 4, 9]], CPU)?;
            let patches = Some(noise((16, 3 * 2 * 4 * 4)));
            let grid = Some(Tensor::new(&[[1u32, 4, 4]], CPU)?);
            let model = qwen3_vl::Qwen3VLModel::new(&parse(config)?, vb)?;
            model.forward(&prompt, patches, None, grid, None, vec![7], vec![vec![(1, 5)]], vec![vec![]], &[0])
        }),
        family("siglip", |vb| {
            Ok(siglip::Model::new(&parse(both(json!({}), json!({})))?, vb)?.forward(&images(16), &ids())?.0)
        }),
        family("trocr", |vb| {
            let decoder = small!(
                "cross_attention_hidden_size": 32, "dropout": 0.0, "attention_dropout": 0.0, "activation_dropout": 0.0,
                "init_std": 0.02, "decoder_layerdrop": 0.0
            );
            let mut model = trocr::TrOCRModel::new(&small!(), &decoder, vb)?;
            let seen = model.encoder().forward(&images(16))?;
            // Its causal mask is also laid over the image's patches, so it takes one token at a time.
            model.decode(&ids().i((.., ..1))?.contiguous()?, &seen, 0)
        }),
    ]
}
