//! Encoders of text, and encoder-decoders.

use candle_core::{DType, Module};

use super::models::*;
use crate::inputs::{ids, ids_below, ones};
use crate::{Families, family, small};

pub fn all() -> Families {
    vec![
        family("bert", |vb| bert::BertModel::load(vb, &small!())?.forward(&ids(), &ones(), Some(&ones()))),
        family("debertav2", |vb| {
            let config = small!(
                "relative_attention": true, "max_relative_positions": -1, "position_biased_input": false,
                "pos_att_type": ["p2c", "c2p"], "position_buckets": 8, "share_att_key": true,
                "norm_rel_ebd": "layer_norm"
            );
            debertav2::DebertaV2Model::load(vb, &config)?.forward(&ids(), None, None)
        }),
        family("distilbert", |vb| {
            let hidden = ones().zeros_like()?.to_dtype(DType::U8)?.unsqueeze(1)?.unsqueeze(1)?;
            distilbert::DistilBertModel::load(vb, &small!("activation": "gelu"))?.forward(&ids(), &hidden)
        }),
        family("jina_bert", |vb| {
            jina_bert::BertModel::new(vb, &small!("position_embedding_type": "alibi"))?.forward(&ids())
        }),
        family("marian", |vb| {
            let config = small!("forced_eos_token_id": 2, "share_encoder_decoder_embeddings": true);
            let mut model = marian::MTModel::new(&config, vb)?;
            let encoded = model.encoder().forward(&ids(), 0)?;
            model.decode(&ids_below(20, (2, 5)), &encoded, 0)
        }),
        family("modernbert", |vb| {
            let config = small!(
                "global_attn_every_n_layers": 2, "global_rope_theta": 10000.0, "local_attention": 4,
                "local_rope_theta": 1000.0
            );
            modernbert::ModernBert::load(vb, &config)?.forward(&ids(), &ones())
        }),
        family("nomic_bert", |vb| {
            nomic_bert::NomicBertModel::load(vb, &small!("activation_function": "swiglu"))?.forward(&ids(), None, None)
        }),
        family("nvembed_v2", |vb| {
            nvembed_v2::embedding::Model::new(&small!(), vb)?.forward(&ones(), &ids(), DType::F32)
        }),
        family("stella_en_v5", |vb| {
            let config = stella_en_v5::Config {
                vocab_size: 32,
                hidden_size: 32,
                intermediate_size: 48,
                num_hidden_layers: 2,
                num_attention_heads: 4,
                max_position_embeddings: 32,
                ..stella_en_v5::Config::new_400_m_v5(stella_en_v5::EmbedDim::Dim256)
            };
            stella_en_v5::Model::new(&config, vb)?.forward(&ids(), &ones())
        }),
        family("t5", |vb| {
            let config = small!(
                "d_kv": 8, "d_ff": 48, "relative_attention_num_buckets": 8, "dropout_rate": 0.0,
                "initializer_factor": 1.0, "feed_forward_proj": "gated-gelu"
            );
            t5::T5ForConditionalGeneration::load(vb, &config)?.forward(&ids(), &ids_below(20, (2, 5)))
        }),
        family("xlm_roberta", |vb| {
            let model = xlm_roberta::XLMRobertaModel::new(&small!("position_embedding_type": "absolute"), vb)?;
            model.forward(&ids(), &ones(), &ones(), None, None, None)
        }),
    ]
}
