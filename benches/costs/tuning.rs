//! candle-tune's step, on a model of SmolLM2-135M's shape.

use std::sync::Arc;

use anyhow::Result;
use candle_core::{DType, Device};
use candle_layers::lora::{self, LoraOptions, TargetModules};
use candle_layers::optim::{Accumulator, AdamWOptions, GradScaler, GradScalerOptions, OptimizerConfig, Run, Schedule};
use candle_layers::parallel::{self, Replica};
use candle_layers::quant::{self, QuantizeOptions};
use candle_layers::{Generator, autograd};
use serde_json::json;

use crate::data::{PassSize, pad};
use crate::model::{Config, LanguageModel, PassOptions};
use crate::sequence::{Sequence, Tokens};
use crate::stepper::Stepper;
use crate::trace::Tracer;

const LORA: Job = Job {
    dtype: DType::BF16,
    has_adapters: true,
    is_quantized: false,
    recompute: false,
    is_plain_loop: false,
    batch: 4,
    lengths: &[512; 3],
};

pub const JOBS: [(&str, Job); 6] = [
    ("SmolLM2-135M, LoRA, 4 × 512, bf16", LORA),
    (
        "the same, as lengths vary up to 512",
        Job { lengths: &[200, 260, 130, 390, 301, 512, 77, 470, 340, 505], ..LORA },
    ),
    ("the same at 512, in a plain loop", Job { is_plain_loop: true, ..LORA }),
    ("the same at 512, recomputed", Job { recompute: true, ..LORA }),
    ("the same at 512, on 4-bit weights", Job { is_quantized: true, ..LORA }),
    ("SmolLM2-135M, whole, 8 × 512, f32", Job { dtype: DType::F32, has_adapters: false, batch: 8, ..LORA }),
];

#[derive(Clone, Copy)]
pub struct Job {
    dtype: DType,
    has_adapters: bool,
    is_quantized: bool,
    recompute: bool,
    /// Whether the step is one that a user might write, which puts off no check.
    is_plain_loop: bool,
    batch: usize,
    /// Of each step's sequences.
    lengths: &'static [usize],
}

impl Job {
    pub fn train(self, tracer: &Tracer) -> Result<()> {
        let mut model = self.model()?;
        let optimiser = OptimizerConfig::new(AdamWOptions::default()).decay_biases_and_norms(false).build(&model)?;
        let mut run = Run::new(optimiser, Schedule::default(), Generator::new(0));
        run.scaler = GradScaler::new(GradScalerOptions::default().enabled(false))?;
        parallel::run(|world| {
            let mut stepper = Stepper {
                replica: Replica::new(world, &mut model)?,
                model: &model,
                gradients: Accumulator::new(&model),
                max_gradient_norm: 1.0,
                seed: 0,
                pass: PassSize { sequences: self.batch, tokens: usize::MAX },
                recompute: self.recompute,
                world,
            };
            for &length in self.lengths {
                let sequences = Vec::from_iter((0..self.batch).map(|_| sequence(length)));
                tracer.step(|| match self.is_plain_loop {
                    true => plain_step(&model, &mut stepper.gradients, &mut run, &sequences),
                    false => Ok(stepper.step(&mut run, &sequences, None).map(drop)?),
                })?;
            }
            Ok(())
        })
    }

    fn model(self) -> Result<LanguageModel> {
        let config = json!({
            "model_type": "llama", "vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536,
            "num_hidden_layers": 30, "num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": true,
        });
        let config = Arc::new(Config::read(&serde_json::from_value(config)?)?);
        let mut model = LanguageModel::new(&config, self.dtype, &Device::Cpu)?;
        if self.is_quantized {
            quant::quantize(&mut model, &QuantizeOptions::default())?;
        }
        if self.has_adapters {
            lora::attach(&mut model, &LoraOptions::new(TargetModules::AllLinear).r(8), &mut Generator::new(0))?;
        }
        Ok(model)
    }
}

fn plain_step(model: &LanguageModel, gradients: &mut Accumulator, run: &mut Run, sequences: &[Sequence]) -> Result<()> {
    let batch = pad(sequences, model.device())?;
    let loss = model.loss(&model.states(&batch, PassOptions::default())?, &batch.targets)?;
    gradients.add(&autograd::backward(&loss)?)?;
    gradients.clip_norm(1.0)?;
    gradients.step(&mut run.optimiser)?;
    gradients.zero_grad();
    Ok(())
}

/// With that many inputs, each of which has a target.
fn sequence(length: usize) -> Sequence {
    let mut tokens = Tokens::default();
    (0..=length as u32).for_each(|id| tokens.push(id, true));
    Sequence { line: None, tokens }
}
