//! Reads lines of one to five handwritten digits, column by column, with a bidirectional LSTM and CTC.

mod common;

use anyhow::Result;
use candle_core::{DType, Device, IndexOp, Module, Tensor};
use candle_layers::loss::{CTCOptions, ctc_loss_with};
use candle_layers::optim::{AdamW, Optimizer};
use candle_layers::{Generator, LSTM, LSTMOptions, Layer, Linear, LinearOptions};
use candle_layers::{LogSoftmaxOptions, impl_layer, log_softmax};
use common::data::Dataset;

const CPU: &Device = &Device::Cpu;
/// A digit's width and height.
const SIDE: usize = 8;
const MOST_DIGITS: usize = 5;
const BLANK: usize = 10;

struct Lines {
    /// `(column, line, pixel)`. Other digits follow the end of a short line, and must be ignored.
    columns: Tensor,
    /// `(line, digit)`
    labels: Tensor,
    digit_counts: Vec<usize>,
}

impl Lines {
    fn draw(digits: &Dataset, count: usize, generator: &mut Generator) -> Result<Self> {
        let chosen = digits.select(&digits.shuffled_indices(generator)?.i(..count * MOST_DIGITS)?)?;
        let images = chosen.inputs.reshape((count, MOST_DIGITS, SIDE, SIDE))?;
        Ok(Self {
            columns: images.permute((1, 3, 0, 2))?.reshape((MOST_DIGITS * SIDE, count, SIDE))?,
            labels: chosen.labels.reshape((count, MOST_DIGITS))?,
            digit_counts: (0..count).map(|line| 1 + line % MOST_DIGITS).collect(),
        })
    }

    fn widths(&self) -> Vec<usize> {
        self.digit_counts.iter().map(|count| count * SIDE).collect()
    }
}

#[derive(Clone)]
struct Recogniser {
    lstm: LSTM,
    head: Linear,
}

impl_layer!(Recogniser { lstm, head });

impl Recogniser {
    fn new(generator: &mut Generator) -> Result<Self> {
        Ok(Self {
            lstm: LSTMOptions::new(SIDE, 48).bidirectional(true).build(DType::F32, CPU, generator)?,
            head: LinearOptions::new(2 * 48, BLANK + 1).build(DType::F32, CPU, generator)?,
        })
    }

    fn log_probs(&self, lines: &Lines) -> Result<Tensor> {
        let (features, _) = self.lstm.forward_with_lengths(&lines.columns, &lines.widths(), None)?;
        Ok(log_softmax(&self.head.forward(&features)?, LogSoftmaxOptions::default().dim(-1))?)
    }

    /// The likeliest class of each column, without repeats and blanks.
    fn read(&self, lines: &Lines) -> Result<Vec<Vec<u32>>> {
        let mut readings = self.log_probs(lines)?.argmax(2)?.t()?.to_vec2::<u32>()?;
        for (reading, width) in readings.iter_mut().zip(lines.widths()) {
            reading.truncate(width);
            reading.dedup();
            reading.retain(|&class| class as usize != BLANK);
        }
        Ok(readings)
    }
}

fn main() -> Result<()> {
    let (training, held_out) = Dataset::read(&common::digits("data.safetensors"), CPU)?.split()?;
    let generator = &mut Generator::new(1);
    let model = Recogniser::new(generator)?;
    let mut optimiser = AdamW::new_lr(model.trainable_variables(), 0.02)?;
    for step in 1..=1000 {
        let lines = Lines::draw(&training, 30, generator)?;
        let options = CTCOptions::default().blank(BLANK);
        let loss =
            ctc_loss_with(&model.log_probs(&lines)?, &lines.labels, &lines.widths(), &lines.digit_counts, options)?;
        optimiser.backward_step(&loss)?;
        common::report_loss(step, &loss)?;
    }

    let lines = Lines::draw(&held_out, 70, generator)?;
    let labels = lines.labels.to_vec2::<u32>()?;
    let written = labels.iter().zip(&lines.digit_counts).map(|(labels, &count)| &labels[..count]);
    let right = model.read(&lines)?.iter().zip(written).filter(|(read, written)| read == written).count();
    common::report_accuracy(right, labels.len());
    Ok(())
}
