//! Writes an answer, a token at a time.

use anyhow::{Result, ensure};
use candle_core::{DType, Device, Tensor};
use candle_layers::functional::multinomial;
use candle_layers::{Generator, Layer};

use crate::model::LanguageModel;
use crate::tokenizer::Tokenizer;

/// A long prompt goes through the model in parts, to bound the activations.
const PROMPT_TOKENS_AT_A_TIME: usize = 512;

/// How the next token is chosen. The default takes the likeliest.
#[derive(Clone, Copy, Default)]
pub struct Sampling {
    pub temperature: f64,
    pub top_k: Option<usize>,
    pub top_p: Option<f64>,
    pub seed: u64,
}

impl Sampling {
    /// Applies the temperature, top-k and top-p in that order, as `transformers` does.
    fn choose(&self, logits: Vec<f32>, generator: &mut Generator) -> Result<u32> {
        ensure!(logits.iter().all(|logit| logit.is_finite()), "the model's outputs are not finite");
        let mut ranked = Vec::from_iter(logits.into_iter().zip(0u32..));
        let likeliest_first = |a: &(f32, u32), b: &(f32, u32)| b.0.total_cmp(&a.0).then(a.1.cmp(&b.1));
        let kept = if self.temperature == 0.0 { Some(1) } else { self.top_k };
        if let Some(kept) = kept.filter(|&kept| kept < ranked.len()) {
            ranked.select_nth_unstable_by(kept, likeliest_first);
            ranked.truncate(kept);
        }
        ranked.sort_unstable_by(likeliest_first);
        let (highest, likeliest) = ranked[0];
        if ranked.len() == 1 {
            return Ok(likeliest);
        }

        let weight = |(logit, _): &(f32, u32)| (f64::from(logit - highest) / self.temperature).exp();
        let mut weights = Vec::from_iter(ranked.iter().map(weight));
        if let Some(top_p) = self.top_p {
            let mut missing = top_p * weights.iter().sum::<f64>();
            let last = weights.iter().position(|weight| {
                missing -= weight;
                missing <= 0.0
            });
            weights.truncate(last.map_or(usize::MAX, |last| last + 1));
        }
        let drawn = multinomial(&Tensor::new(weights, &Device::Cpu)?, 1, true, generator)?.to_vec1::<u32>()?;
        Ok(ranked[drawn[0] as usize].1)
    }
}

/// What ended an answer.
#[derive(PartialEq)]
pub enum End {
    StopToken,
    Limit,
}

pub struct Generation<'a> {
    pub prompt: &'a [u32],
    pub max_tokens: usize,
    pub sampling: Sampling,
}

impl Generation<'_> {
    /// Gives the text to `emit` as it comes.
    pub fn run(
        &self,
        model: &LanguageModel,
        tokenizer: &Tokenizer,
        mut emit: impl FnMut(&str) -> Result<()>,
    ) -> Result<End> {
        let model = model.inference_copy()?;
        let mut cache = model.empty_cache();
        let mut generator = Generator::new(self.sampling.seed);
        let mut text = tokenizer.stream_after(self.prompt);
        let mut unseen = self.prompt.to_vec();
        let mut end = End::Limit;
        for _ in 0..self.max_tokens {
            let mut logits = Vec::new();
            for part in unseen.chunks(PROMPT_TOKENS_AT_A_TIME) {
                logits = model.next_logits(part, &mut cache)?.to_dtype(DType::F32)?.to_vec1()?;
            }
            let id = self.sampling.choose(logits, &mut generator)?;
            if tokenizer.is_stop(id) {
                end = End::StopToken;
                break;
            }
            emit(&text.push(id)?)?;
            unseen = vec![id];
        }
        emit(&text.held_back()?)?;
        Ok(end)
    }
}
