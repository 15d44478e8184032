//! Language models.

use candle_core::{DType, IndexOp, Result, Tensor};
use serde_json::{Value, json};

use super::models::*;
use crate::inputs::{BATCH, CPU, LENGTH, fields, ids, parse};
use crate::{Families, family, small};

/// The last output of a recurrent model, which takes one column of the ids at a time.
fn one_by_one(mut step: impl FnMut(&Tensor) -> Result<Tensor>) -> Result<Tensor> {
    (0..LENGTH - 1).try_for_each(|column| step(&ids().i((.., column))?.contiguous()?).map(drop))?;
    step(&ids().i((.., LENGTH - 1))?.contiguous()?)
}

fn glm() -> Value {
    fields(json!({
        "kv_channels": 8, "layernorm_epsilon": 1e-6, "rmsnorm": true, "apply_residual_connection_post_layernorm": false,
        "post_layer_norm": true, "add_bias_linear": false, "add_qkv_bias": true, "bias_dropout_fusion": true,
        "multi_query_attention": true, "multi_query_group_num": 2, "apply_query_key_layer_scaling": true,
        "attention_softmax_in_fp32": true, "fp32_residual_connection": false
    }))
}

fn rwkv() -> Value {
    fields(json!({"attention_hidden_size": 32, "head_size": 8, "num_attention_heads": 8, "rescale_every": 6}))
}

pub fn all() -> Families {
    vec![
        family("based", |vb| {
            let config = small!(
                "alt_mixer_layers": [0], "alt_mixer_2_layers": [1], "n_layer": 3, "n_inner": 64,
                "alt_mixer": {"num_heads": 4, "feature_dim": 4, "feature_map": {"input_dim": 4}},
                "alt_mixer_2": {"num_heads": 4, "window_size": 4}
            );
            based::Model::new(&config, vb)?.forward(&ids().i(..1)?, 0)
        }),
        family("bigcode", |vb| {
            let config = bigcode::Config {
                vocab_size: 32,
                max_position_embeddings: 32,
                num_hidden_layers: 2,
                hidden_size: 32,
                n_inner: Some(48),
                num_attention_heads: 4,
                ..bigcode::Config::starcoder_1b()
            };
            bigcode::GPTBigCode::load(vb, config)?.forward(&ids(), 0)
        }),
        family("chatglm", |vb| {
            let config = chatglm::Config {
                num_layers: 2,
                padded_vocab_size: 32,
                hidden_size: 32,
                ffn_hidden_size: 48,
                kv_channels: 8,
                num_attention_heads: 4,
                seq_length: 32,
                ..chatglm::Config::glm3_6b()
            };
            chatglm::Model::new(&config, vb)?.forward(&ids().i(..1)?)
        }),
        family("codegeex4_9b", |vb| codegeex4_9b::Model::new(&parse(glm())?, vb)?.forward(&ids().i(..1)?)),
        family("deepseek2", |vb| {
            let config = small!(
                "qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 8, "kv_lora_rank": 16, "q_lora_rank": 16,
                "n_group": 1, "topk_group": 1, "n_routed_experts": 3, "n_shared_experts": 1, "first_k_dense_replace": 1,
                "norm_topk_prob": false
            );
            deepseek2::DeepSeekV2::new(&config, vb)?.forward(&ids(), 0)
        }),
        family("falcon", |vb| {
            let config = falcon::Config {
                vocab_size: 32,
                hidden_size: 32,
                num_hidden_layers: 2,
                num_attention_heads: 4,
                ..falcon::Config::falcon7b()
            };
            falcon::Falcon::load(vb, config)?.forward(&ids().i(..1)?)
        }),
        family("gemma", |vb| gemma::Model::new(false, &small!(), vb)?.forward(&ids(), 0)),
        family("gemma2", |vb| {
            let config = small!(
                "hidden_activation": "gelu_pytorch_tanh", "query_pre_attn_scalar": 8,
                "attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0
            );
            gemma2::Model::new(false, &config, vb)?.forward(&ids(), 0)
        }),
        family("gemma3", |vb| {
            let config = small!(
                "hidden_activation": "gelu_pytorch_tanh", "query_pre_attn_scalar": 8,
                "num_key_value_heads": 1, "rope_local_base_freq": 10000.0, "sliding_window_pattern": 2
            );
            gemma3::Model::new(false, &config, vb)?.forward(&ids(), 0)
        }),
        family("gemma4", |vb| {
            let config = small!("layer_types": ["sliding_attention", "full_attention"], "global_head_dim": 8);
            gemma4::text::TextModel::new(&config, vb)?.forward(&ids(), 0)
        }),
        family("glm4", |vb| glm4::Model::new(&parse(glm())?, vb)?.forward(&ids().i(..1)?)),
        family("glm4_new", |vb| glm4_new::ModelForCausalLM::new(&small!(), vb)?.forward(&ids().i(..1)?, 0)),
        family("granite", |vb| {
            let config = granite::GraniteConfig::into_config(small!(), false);
            let mut cache = granite::Cache::new(true, DType::F32, &config, CPU)?;
            granite::Granite::load(vb, &config)?.forward(&ids(), 0, &mut cache)
        }),
        family("granitemoehybrid", |vb| {
            use granitemoehybrid::*;
            let config = GraniteMoeHybridConfig::into_config(small!(), false);
            let mut cache = GraniteMoeHybridCache::new(true, DType::F32, &config, CPU)?;
            GraniteMoeHybrid::load(vb, &config)?.forward(&ids(), 0, &mut cache)
        }),
        family("helium", |vb| helium::Model::new(&small!("mlp_bias": false), vb)?.forward(&ids(), 0)),
        family("lfm2", |vb| {
            let config = lfm2::Lfm2Config::into_config(small!("layer_types": ["conv", "full_attention"]), false);
            let mut cache = lfm2::Cache::new(true, DType::F32, &config, CPU)?;
            lfm2::Model::new(&config, vb)?.forward(&ids(), 0, &mut cache)
        }),
        family("llama", |vb| {
            let config = llama::LlamaConfig::into_config(small!(), false);
            let mut cache = llama::Cache::new(true, DType::F32, &config, CPU)?;
            llama::Llama::load(vb, &config)?.forward(&ids(), 0, &mut cache)
        }),
        family("llama2_c", |vb| {
            let config = llama2_c::Config { vocab_size: 32, n_layers: 2, seq_len: 32, ..llama2_c::Config::tiny_260k() };
            let mut cache = llama2_c::Cache::new(true, &config, vb.pp("rot"))?;
            llama2_c::Llama::load(vb, config)?.forward(&ids(), 0, &mut cache)
        }),
        family("mamba", |vb| {
            let config = small!();
            let mut state = mamba::State::new(1, &config, DType::F32, CPU)?;
            let model = mamba::Model::new(&config, vb)?;
            one_by_one(|ids| model.forward(&ids.i(..1)?, &mut state))
        }),
        family("mamba2", |vb| {
            let config = parse(json!({"d_model": 32, "n_layer": 2, "vocab_size": 32, "d_state": 8, "headdim": 16}))?;
            let mut state = mamba2::State::new(BATCH, &config, DType::F32, CPU)?;
            mamba2::Model::new(&config, vb)?.forward_prefill(&ids(), &mut state, 4)
        }),
        family("mistral", |vb| mistral::Model::new(&small!(), vb)?.forward(&ids(), 0)),
        family("mixformer", |vb| {
            mixformer::MixFormerSequentialForCausalLM::new(&small!("rotary_dim": 4), vb)?.forward(&ids())
        }),
        family("mixtral", |vb| mixtral::Model::new(&small!(), vb)?.forward(&ids(), 0)),
        family("olmo", |vb| olmo::Model::new(&small!(), vb)?.forward(&ids(), 0)),
        family("olmo2", |vb| olmo2::Model::new(&small!(), vb)?.forward(&ids(), 0)),
        family("phi", |vb| phi::Model::new(&small!("qk_layernorm": false), vb)?.forward(&ids())),
        family("phi3", |vb| phi3::Model::new(&small!(), vb)?.forward(&ids(), 0)),
        family("qwen2", |vb| qwen2::ModelForCausalLM::new(&small!(), vb)?.forward(&ids(), 0)),
        family("qwen2_moe", |vb| {
            qwen2_moe::Model::new(&small!("shared_expert_intermediate_size": 16), vb)?.forward(&ids(), 0)
        }),
        family("qwen3", |vb| qwen3::ModelForCausalLM::new(&small!(), vb)?.forward(&ids(), 0)),
        family("qwen3_moe", |vb| qwen3_moe::ModelForCausalLM::new(&small!(), vb)?.forward(&ids(), 0)),
        family("recurrent_gemma", |vb| {
            let config = small!(
                "attention_window_size": 16, "conv1d_width": 4, "logits_soft_cap": 30.0, "hidden_activation": "gelu",
                "block_types": ["recurrent", "attention"]
            );
            recurrent_gemma::Model::new(&config, vb)?.forward(&ids().i(..1)?, 0)
        }),
        family("rwkv_v5", |vb| {
            let config = parse(rwkv())?;
            let mut state = rwkv_v5::State::new(1, &config, CPU)?;
            let model = rwkv_v5::Model::new(&config, vb)?;
            one_by_one(|ids| model.forward(&ids.i(..1)?.unsqueeze(1)?, &mut state))
        }),
        family("rwkv_v6", |vb| {
            let config = parse(rwkv())?;
            let mut state = rwkv_v6::State::new(1, &config, CPU)?;
            let model = rwkv_v6::Model::new(&config, vb)?;
            one_by_one(|ids| model.forward(&ids.i(..1)?.unsqueeze(1)?, &mut state))
        }),
        family("rwkv_v7", |vb| {
            // The model reads its ranks off these.
            for name in ["w1", "a1", "v1", "g1"] {
                vb.pp("blocks.0.att").get((32, 8), name)?;
            }
            let config = small!("version": "V7", "head_size": 8);
            let mut state = rwkv_v7::State::new(&config, CPU)?;
            rwkv_v7::Model::new(&config, vb)?.forward_seq(&ids().i(0)?.to_vec1()?, &mut state)
        }),
        family("smol", |vb| smol::smollm3::ModelForCausalLM::new(&small!(), vb)?.forward(&ids(), 0)),
        family("stable_lm", |vb| stable_lm::Model::new(&small!(), vb)?.forward(&ids(), 0)),
        family("starcoder2", |vb| {
            starcoder2::Model::new(&small!("norm_epsilon": 1e-6, "use_bias": true), vb)?.forward(&ids(), 0)
        }),
    ]
}
