//! Sentences and labelled lines, as the model takes them.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Error, Result, bail, ensure};
use candle_core::{Device, Tensor};
use tokenizers::{PaddingParams, Tokenizer, TruncationParams};

use crate::common::read_text;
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

pub struct Sample {
    pub class: u32,
    pub text: String,
}

/// Reads lines of a label, a tab and a text. Gives the labels in order, and the samples.
pub fn read_labelled(path: &Path) -> Result<(Vec<String>, Vec<Sample>)> {
    let content = read_text(path)?;
    let mut lines = Vec::new();
    for (number, line) in (1..).zip(content.lines()).filter(|(_, line)| !line.trim().is_empty()) {
        match line.split_once('\t').map(|(label, text)| (label.trim(), text.trim())) {
            Some((label, _)) if lines.is_empty() && label.eq_ignore_ascii_case("label") => {}
            Some((label, text)) if !label.is_empty() && !text.is_empty() => lines.push((label, text)),
            _ => bail!("{}, line {number}: expected a label, a tab and a text", path.display()),
        }
    }
    let labels = Vec::from_iter(BTreeSet::from_iter(lines.iter().map(|&(label, _)| label)));
    ensure!(labels.len() > 1, "{} must have at least two different labels", path.display());
    ensure!(
        2 * labels.len() <= lines.len(),
        "{} has {} different labels in {} lines; the label must come first, and the text after the tab",
        path.display(),
        labels.len(),
        lines.len()
    );
    let class = |label| labels.binary_search(&label).expect("it was listed") as u32;
    let samples = lines.iter().map(|&(label, text)| Sample { class: class(label), text: text.into() }).collect();
    Ok((labels.iter().map(|&label| label.into()).collect(), samples))
}
