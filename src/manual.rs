//! Runs the programs in the manual as doc tests.

#[doc = include_str!("../docs/activations.md")]
mod activations {}

#[doc = include_str!("../docs/autograd.md")]
mod autograd {}

#[doc = include_str!("../docs/checkpoints.md")]
mod checkpoints {}

#[doc = include_str!("../docs/configs.md")]
mod configs {}

#[doc = include_str!("../docs/convolutions.md")]
mod convolutions {}

#[doc = include_str!("../docs/functions.md")]
mod functions {}

#[doc = include_str!("../docs/initialisation.md")]
mod initialisation {}

#[doc = include_str!("../docs/lora.md")]
mod lora {}

#[doc = include_str!("../docs/losses.md")]
mod losses {}

#[doc = include_str!("../docs/parallel.md")]
mod parallel {}

#[doc = include_str!("../docs/porting.md")]
mod porting {}

#[doc = include_str!("../docs/quantisation.md")]
mod quantisation {}

#[doc = include_str!("../docs/recurrent.md")]
mod recurrent {}

#[doc = include_str!("../docs/training.md")]
mod training {}

#[doc = include_str!("../docs/transformers.md")]
mod transformers {}

#[doc = include_str!("../docs/tree.md")]
mod tree {}
