//! An actor and a critic on one trunk, with PPO's clipped loss and an entropy bonus.

use candle_core::{Result, Tensor};
use candle_layers::functional::Chainable;
use candle_layers::{Linear, impl_layer};

use super::{Batch, Network, Parts, Size};

const FEATURES: usize = 64;
const ACTIONS: usize = 18;
const CLIP: f64 = 0.2;
const VALUE_WEIGHT: f64 = 0.5;
const ENTROPY_WEIGHT: f64 = 0.01;

#[derive(Clone)]
pub struct Policy {
    trunk: Vec<Linear>,
    actor: Linear,
    critic: Linear,
}

impl_layer!(Policy { trunk, actor, critic });

impl Network for Policy {
    fn new(Size { width, depth }: Size, parts: &mut Parts) -> Result<Self> {
        let trunk = (0..depth).map(|index| parts.linear(if index == 0 { FEATURES } else { width }, width));
        let trunk = trunk.collect::<Result<_>>()?;
        Ok(Self { trunk, actor: parts.linear(width, ACTIONS)?, critic: parts.linear(width, 1)? })
    }

    fn loss(&self, batch: &Batch) -> Result<Tensor> {
        let mut x = batch["states"].chain();
        for layer in &self.trunk {
            x = x.apply(layer)?.tanh()?;
        }
        let log_probs = x.apply(&self.actor)?.log_softmax(1)?;

        let advantages = batch["advantages"].chain();
        let spread = (advantages.var(0)?.sqrt()? + 1e-8)?;
        let advantages = advantages.sub(&advantages.mean(0)?)?.div(&spread)?;

        let ratios = log_probs.gather(&batch["actions"], 1)?.sub(&batch["old_log_probs"])?.exp()?;
        let clipped = ratios.clamp(1.0 - CLIP, 1.0 + CLIP)?.mul(&advantages)?;
        let gain = ratios.mul(&advantages)?.minimum(&clipped)?.mean_all()?;
        let entropy = log_probs.exp()?.mul(&log_probs)?.sum(1)?.mean_all()?.neg()?;
        let value_error = x.apply(&self.critic)?.sub(&batch["returns"])?.sqr()?.mean_all()?;
        Ok(value_error.mul(VALUE_WEIGHT)?.sub(&gain)?.sub(&entropy.mul(ENTROPY_WEIGHT)?)?.into_tensor())
    }
}
