//! Learns an embedding of handwritten digits with a triplet loss, and classifies by the nearest neighbour in it.

mod common;

use anyhow::{Context, Result};
use candle_core::{DType, Device, Tensor};
use candle_layers::loss::triplet_margin_loss;
use candle_layers::optim::{Optimizer, OptimizerConfig, RAdamOptions};
use candle_layers::{GELU, Generator, LinearOptions, PairwiseDistance, Sequential};
use common::data::Dataset;

const CPU: &Device = &Device::Cpu;
const BATCH: usize = 128;

/// Random anchors, then a sample of each one's class, and then one of another class.
fn triplets(digits: &Dataset, generator: &mut Generator) -> Result<[Tensor; 3]> {
    let shuffled = digits.select(&digits.shuffled_indices(generator)?)?;
    let labels = shuffled.labels.to_vec1::<u32>()?;
    let partners = |is_alike: bool| {
        let partner = |anchor: usize| {
            let fits = |&other: &usize| (labels[other] == labels[anchor]) == is_alike;
            (anchor + 1..labels.len()).find(fits).map(|other| other as u32)
        };
        let indices: Vec<u32> = (0..BATCH).map(partner).collect::<Option<_>>().context("a class is too rare")?;
        anyhow::Ok(shuffled.select(&Tensor::new(indices, CPU)?)?.inputs)
    };
    Ok([shuffled.inputs.narrow(0, 0, BATCH)?, partners(true)?, partners(false)?])
}

fn main() -> Result<()> {
    let (training, held_out) = Dataset::read(&common::digits("data.safetensors"), CPU)?.split()?;
    let generator = &mut Generator::new(1);
    let mut linear = |inputs, outputs| LinearOptions::new(inputs, outputs).build(DType::F32, CPU, generator);
    let model = Sequential::new().with(linear(64, 64)?).with(GELU::default()).with(linear(64, 8)?);
    let mut optimiser = OptimizerConfig::new(RAdamOptions::default().lr(0.02)).build(&model)?;
    for step in 1..=500 {
        let [anchors, positives, negatives] = triplets(&training, generator)?.map(|images| model.forward(&images));
        let loss = triplet_margin_loss(&anchors?, &positives?, &negatives?)?;
        optimiser.backward_step(&loss)?;
        common::report_loss(step, &loss)?;
    }

    let queries = model.forward(&held_out.inputs)?.unsqueeze(1)?;
    let distances = PairwiseDistance::default().forward(&queries, &model.forward(&training.inputs)?)?;
    let guesses = training.select(&distances.argmin(1)?)?.labels;
    let right = guesses.eq(&held_out.labels)?.to_dtype(DType::U32)?.sum_all()?.to_scalar::<u32>()?;
    common::report_accuracy(right as usize, held_out.count());
    Ok(())
}
