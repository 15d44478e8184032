//! Runs the programs in the manual as doc tests.

#[doc = include_str!("../docs/activations.md")]
mod activations {}

#[doc = include_str!("../docs/autograd.md")]
mod autograd {}

#[doc = include_str!("../docs/checkpoints.md")]
mod checkpoints {}

#[doc = include_str!("../docs/functions.md")]
mod functions {}

#[doc = include_str!("../docs/layers.md")]
mod layers {}

#[doc = include_str!("../docs/lora.md")]
mod lora {}

#[doc = include_str!("../docs/parallel.md")]
mod parallel {}

#[doc = include_str!("../docs/porting.md")]
mod porting {}

#[doc = include_str!("../docs/training.md")]
mod training {}

#[doc = include_str!("../docs/tutorial.md")]
mod tutorial {}
