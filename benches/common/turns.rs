//! Contenders that take turns at one piece of work, each in a new process, so that their memory can be told apart.

use std::process::Command;

use anyhow::{Context, Result};
use candle_core::Tensor;
use candle_layers::Layer;
use candle_layers::optim::{AdamW, Optimizer};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::{Args, Peer, ROUNDS, median_seconds, peak_memory_growth, threads};

const SECONDS_IN_A_TURN: f64 = 1.0;
/// A peer whose step takes more seconds has only one turn.
const LONGEST_REPEATED: f64 = 30.0;

pub type Step = Box<dyn FnMut() -> Result<()>>;

/// The best median time of a step, the most memory that it took, and its operations in products. NaN if not measured.
#[derive(Clone, Copy)]
pub struct Measured {
    pub seconds: f64,
    pub mib: f64,
    pub operations: f64,
}

impl Measured {
    pub const NOTHING: Self = Self { seconds: f64::NAN, mib: f64::NAN, operations: f64::NAN };

    pub fn take_turn(&mut self, command: &mut Command, work: &impl Serialize, variant: &Value) -> Result<()> {
        let answer =
            Peer::start(command)?.ask(&json!({"work": work, "variant": variant, "budget": SECONDS_IN_A_TURN}))?;
        self.seconds = self.seconds.min(answer[0]);
        self.mib = self.mib.max(answer[1]);
        self.operations = answer.get(2).copied().unwrap_or(f64::NAN);
        Ok(())
    }
}

/// Ours, and PyTorch's in the fastest of the `variants` that its `script` has.
pub fn measure(args: &Args, work: &impl Serialize, script: &str, variants: &[Value]) -> Result<[Measured; 2]> {
    let mut ours = Measured::NOTHING;
    let mut theirs = vec![Measured::NOTHING; variants.len()];
    for _ in 0..ROUNDS {
        ours.take_turn(Command::new(std::env::current_exe()?).arg("--child=turn"), work, &Value::Null)?;
        let Some(python) = &args.python else { continue };
        for (variant, result) in variants.iter().zip(&mut theirs) {
            if result.seconds > LONGEST_REPEATED {
                continue;
            }
            result.take_turn(Command::new(python).args([script, &threads().to_string()]), work, variant)?;
        }
    }
    Ok([ours, theirs.into_iter().min_by(|a, b| a.seconds.total_cmp(&b.seconds)).unwrap_or(Measured::NOTHING)])
}

/// Prints the seconds of a step, and the MiB that the peak has grown by since model and data were made.
pub fn answer_one_request<W: DeserializeOwned>(prepare: impl FnOnce(W) -> Result<Step>) -> Result<()> {
    let request: Value = serde_json::from_str(&std::io::stdin().lines().next().context("no request")??)?;
    let mut step = prepare(serde_json::from_value(request["work"].clone())?)?;
    let budget = request["budget"].as_f64().context("no budget")?;
    let (seconds, mib) = peak_memory_growth(|| median_seconds(budget, &mut step))?;
    println!("{seconds} {mib}");
    Ok(())
}

/// A step of AdamW on `loss`. The first makes the optimiser, so that its state counts as memory of the step, as
/// PyTorch's does.
pub fn training_step<M: Layer>(model: M, loss: impl Fn(&M) -> candle_core::Result<Tensor> + 'static) -> Step {
    let mut optimiser = None;
    Box::new(move || {
        let optimiser = match &mut optimiser {
            Some(optimiser) => optimiser,
            None => optimiser.insert(AdamW::new_lr(model.trainable_variables(), 1e-6)?),
        };
        Ok(optimiser.backward_step(&loss(&model)?)?)
    })
}
