//! Contenders that take turns at one piece of work, each in a process of its own, so that their memory can be told
//! apart.

use std::process::Command;

use anyhow::{Context, Result};
use candle_core::Tensor;
use candle_layers::Layer;
use candle_layers::optim::{AdamW, Optimizer};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::{Peer, ROUNDS, median_seconds, peak_memory_growth};

const SECONDS_IN_A_TURN: f64 = 0.4;
/// A contender whose step takes more seconds has only one turn.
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
}

/// Each contender is a command, and the variant of `work` that it does.
pub fn take_turns(work: &impl Serialize, contenders: Vec<(Command, Value)>) -> Result<Vec<Measured>> {
    let mut peers = Vec::new();
    for (mut command, variant) in contenders {
        let mut peer = Peer::start(&mut command)?;
        peer.send(&json!({"work": work, "variant": variant}))?;
        peers.push(peer);
    }
    let when_ready = |peer: &mut Peer| Ok(Measured { operations: peer.receive()?[0], ..Measured::NOTHING });
    let mut results: Vec<Measured> = peers.iter_mut().map(when_ready).collect::<Result<_>>()?;

    for round in 0..ROUNDS {
        for (peer, result) in peers.iter_mut().zip(&mut results) {
            if result.seconds > LONGEST_REPEATED {
                continue;
            }
            let answer = peer.ask(&SECONDS_IN_A_TURN.into())?;
            result.seconds = result.seconds.min(answer[0]);
            // A later turn starts with what the first has left in memory.
            if round == 0 {
                result.mib = answer[1];
            }
        }
    }
    Ok(results)
}

/// A contender's side of [`take_turns`]. The first line has the work, and each later one the seconds of a turn.
pub fn serve_turns<W: DeserializeOwned>(prepare: impl FnOnce(W) -> Result<Step>) -> Result<()> {
    let mut lines = std::io::stdin().lines();
    let request: Value = serde_json::from_str(&lines.next().context("no request")??)?;
    let mut step = prepare(serde_json::from_value(request["work"].clone())?)?;
    println!("{}", Measured::NOTHING.operations);
    for line in lines {
        let budget = line?.parse()?;
        let (seconds, mib) = peak_memory_growth(|| median_seconds(budget, &mut step))?;
        println!("{seconds} {mib}");
    }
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
