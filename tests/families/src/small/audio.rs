//! Models of sound. A codec is tried without its quantiser, whose codes are integers.

use candle_core::Module;

use super::models::*;
use crate::inputs::{BATCH, ids, ids_below, noise};
use crate::{Families, family, small};

pub fn all() -> Families {
    vec![
        family("dac", |vb| {
            let latent = dac::Encoder::new(4, &[2, 2], 8, vb.pp("encoder"))?.forward(&noise((BATCH, 1, 32)))?;
            dac::Decoder::new(8, 16, &[2, 2], 1, vb.pp("decoder"))?.forward(&latent)
        }),
        // One sample, since candle-nn is wrong for more.
        family("encodec", |vb| {
            let config =
                encodec::Config { hidden_size: 8, num_filters: 4, upsampling_ratios: vec![2, 2], ..Default::default() };
            let latent = encodec::Encoder::new(&config, vb.pp("encoder"))?.forward(&noise((1, 1, 32)))?;
            encodec::Decoder::new(&config, vb.pp("decoder"))?.forward(&latent)
        }),
        family("metavoice", |vb| {
            let config = small!("block_size": 32, "speaker_emb_dim": 8);
            metavoice::transformer::Model::new(&config, vb)?.forward(&ids(), &noise((1, 1, 8)), 0)
        }),
        family("mimi", |vb| {
            let mut config = mimi::Config::v0_1(Some(2));
            config.seanet = mimi::seanet::Config { dimension: 16, n_filters: 4, ratios: vec![2, 2], ..config.seanet };
            config.transformer = mimi::transformer::Config {
                d_model: 16,
                num_heads: 2,
                num_layers: 2,
                dim_feedforward: 32,
                ..config.transformer
            };
            let latent =
                mimi::seanet::SeaNetEncoder::new(&config.seanet, vb.pp("encoder"))?.forward(&noise((BATCH, 1, 32)))?;
            let mut transformer =
                mimi::transformer::ProjectedTransformer::new(16, &[16], &config.transformer, vb.pp("transformer"))?;
            mimi::seanet::SeaNetDecoder::new(&config.seanet, vb.pp("decoder"))?
                .forward(&transformer.forward(&latent)?[0])
        }),
        family("parler_tts", |vb| {
            let config = small!("ffn_dim": 48, "num_codebooks": 2, "rope_embeddings": false, "num_key_value_heads": 4);
            let codes = ids_below(32, (1, 2, 5));
            let logits =
                parler_tts::Decoder::new(&config, vb)?.forward(&codes, None, None, &noise((1, 6, 32)), None, 0)?;
            candle_core::Tensor::stack(&logits, 0)
        }),
        family("snac", |vb| {
            let config = small!(
                "sampling_rate": 24000, "encoder_dim": 4, "encoder_rates": [2, 2], "decoder_dim": 16,
                "decoder_rates": [2, 2], "codebook_size": 32, "codebook_dim": 4, "vq_strides": [1], "noise": false,
                "depthwise": false
            );
            snac::Model::new(&config, vb)?.decode(&[&ids()])
        }),
        family("voxtral", |vb| {
            let config = voxtral::VoxtralEncoderConfig {
                hidden_size: 32,
                intermediate_size: 48,
                num_hidden_layers: 2,
                num_attention_heads: 4,
                num_key_value_heads: 4,
                head_dim: 8,
                num_mel_bins: 8,
                max_source_positions: 8,
                ..Default::default()
            };
            voxtral::VoxtralEncoder::new(&config, vb)?.forward(&noise((BATCH, 8, 16)))
        }),
        family("whisper", |vb| {
            let config = small!("num_mel_bins": 8, "max_source_positions": 8, "max_target_positions": 16);
            let mut model = whisper::model::Whisper::load(&vb, config)?;
            let encoded = model.encoder.forward(&noise((BATCH, 8, 16)), true)?;
            let decoded = model.decoder.forward(&ids(), &encoded, true)?;
            model.decoder.final_linear(&decoded)
        }),
    ]
}
