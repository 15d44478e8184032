//! Sentences, as the model takes them.

use anyhow::{Error, Result, ensure};
use candle_core::{Device, Tensor};
use tokenizers::{PaddingParams, Tokenizer, TruncationParams};

use crate::model::Batch;

pub struct Encoder<'a> {
    tokenizer: Tokenizer,
    device: &'a Device,
}

impl<'a> Encoder<'a> {
    /// It cuts longer texts to `max_length` tokens.
    pub fn new(tokenizer: &Tokenizer, max_length: usize, device: &'a Device) -> Result<Self> {
        ensure!(max_length > 2, "a text must have room for more than its two special tokens");
        let mut tokenizer = tokenizer.clone();
        let truncation = TruncationParams { max_length, ..Default::default() };
        tokenizer.with_padding(Some(PaddingParams::default())).with_truncation(Some(truncation)).map_err(Error::msg)?;
        Ok(Self { tokenizer, device })
    }

    pub fn batch(&self, texts: Vec<&str>) -> Result<Batch> {
        let encodings = self.tokenizer.encode_batch(texts, true).map_err(Error::msg)?;
        let ids = Vec::from_iter(encodings.iter().map(|encoding| encoding.get_ids().to_vec()));
        let mask =
            encodings.iter().map(|encoding| Vec::from_iter(encoding.get_attention_mask().iter().map(|&bit| bit as u8)));
        Ok(Batch { ids: Tensor::new(ids, self.device)?, mask: Tensor::new(Vec::from_iter(mask), self.device)? })
    }
}
