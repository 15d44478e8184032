//! Translates numbers from English to German with a `Transformer`: "twenty one" is "ein und zwanzig".

mod common;

use anyhow::Result;
use candle_core::{DType, Device, IndexOp, Module, Tensor};
use candle_layers::functional::{add, reshape};
use candle_layers::loss::{CrossEntropyOptions, cross_entropy_with};
use candle_layers::optim::{AdamW, Optimizer};
use candle_layers::*;

const CPU: &Device = &Device::Cpu;
/// The tokens of a sentence, with its start, its end and its padding.
const LENGTH: usize = 7;
const WIDTH: usize = 32;

/// The tokens before the words.
const PAD: u32 = 0;
const START: u32 = 1;
const END: u32 = 2;
/// The words of both languages are numbered alike: one to nineteen, twenty to ninety, "hundred", and "und".
const ONE: u32 = 3;
const TWENTY: u32 = ONE + 19;
const HUNDRED: u32 = TWENTY + 8;
const UND: u32 = HUNDRED + 1;
const TOKENS: usize = UND as usize + 1;

fn sentence(number: u32, is_german: bool) -> Vec<u32> {
    let word = |small: u32| ONE + small - 1;
    let mut tokens = vec![START];
    if number >= 100 {
        tokens.extend([word(number / 100), HUNDRED]);
    }
    let (rest, units) = (number % 100, number % 10);
    let tens = TWENTY + rest / 10 - 2;
    match rest {
        0 => {}
        1..20 => tokens.push(word(rest)),
        _ if units == 0 => tokens.push(tens),
        _ if is_german => tokens.extend([word(units), UND, tens]),
        _ => tokens.extend([tens, word(units)]),
    }
    tokens.push(END);
    tokens.resize(LENGTH, PAD);
    tokens
}

/// The English and the German sentences.
fn batch(numbers: &[u32]) -> Result<[Tensor; 2]> {
    let sentences = |is_german| Vec::from_iter(numbers.iter().map(|&number| sentence(number, is_german)));
    Ok([Tensor::new(sentences(false), CPU)?, Tensor::new(sentences(true), CPU)?])
}

#[derive(Clone)]
struct Translator {
    english: Embedding,
    german: Embedding,
    places: Embedding,
    transformer: Transformer,
    head: Linear,
}

impl_layer!(Translator { english, german, places, transformer, head });

impl Translator {
    fn new(generator: &mut Generator) -> Result<Self> {
        let sizes = TransformerOptions::default().d_model(WIDTH).nhead(4).dim_feedforward(2 * WIDTH);
        let options = sizes
            .num_encoder_layers(2)
            .num_decoder_layers(2)
            .activation(GELU::default())
            .dropout(0.0)
            .batch_first(true);
        Ok(Self {
            english: EmbeddingOptions::new(TOKENS, WIDTH).build(DType::F32, CPU, generator)?,
            german: EmbeddingOptions::new(TOKENS, WIDTH).build(DType::F32, CPU, generator)?,
            places: EmbeddingOptions::new(LENGTH, WIDTH).build(DType::F32, CPU, generator)?,
            transformer: options.build(DType::F32, CPU, generator)?,
            head: LinearOptions::new(WIDTH, TOKENS).build(DType::F32, CPU, generator)?,
        })
    }

    /// Those of the token after each of `german`.
    fn logits(&self, english: &Tensor, german: &Tensor) -> candle_core::Result<Tensor> {
        let embed = |words: &Embedding, tokens: &Tensor| {
            let places = Tensor::arange(0, tokens.dim(1)? as u32, CPU)?;
            add(&words.forward(tokens)?, self.places.forward(&places)?)
        };
        let (src, tgt) = (embed(&self.english, english)?, embed(&self.german, german)?);
        let is_padding = english.eq(PAD)?;
        let unpadded = AttentionMasks::default().key_padding_mask(Some(&is_padding));
        let causal = AttentionMasks::default().is_causal(true);
        self.head.forward(&self.transformer.forward(&src, &tgt, unpadded, causal, unpadded)?)
    }

    fn translate(&self, english: &Tensor) -> Result<Vec<Vec<u32>>> {
        let mut german = Tensor::full(START, (english.dim(0)?, 1), CPU)?;
        for place in 0..LENGTH - 1 {
            let next = self.logits(english, &german)?.i((.., place))?.argmax_keepdim(1)?;
            german = Tensor::cat(&[german, next], 1)?;
        }
        Ok(german.to_vec2()?)
    }
}

fn main() -> Result<()> {
    let generator = &mut Generator::new(1);
    let numbers = generator.permutation(1000);
    let (held_out, training) = numbers.split_at(200);
    let model = Translator::new(generator)?;
    let mut optimiser = AdamW::new_lr(model.trainable_variables(), 0.003)?;
    for (step, numbers) in (1..=300).zip(training.chunks(32).cycle()) {
        let [english, german] = batch(numbers)?;
        let logits = reshape(&model.logits(&english, &german.i((.., ..LENGTH - 1))?)?, ((), TOKENS))?;
        let options = CrossEntropyOptions::default().ignore_index(PAD.into());
        let loss = cross_entropy_with(&logits, &german.i((.., 1..))?.flatten_all()?, options)?;
        optimiser.backward_step(&loss)?;
        common::report_loss(step, &loss)?;
    }

    let [english, german] = batch(held_out)?;
    let is_right = |(made, wanted): &(Vec<u32>, Vec<u32>)| made.iter().zip(wanted).all(|(m, w)| m == w || *w == PAD);
    let right = model.translate(&english)?.into_iter().zip(german.to_vec2()?).filter(is_right).count();
    common::report_accuracy(right, held_out.len());
    Ok(())
}
