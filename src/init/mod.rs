//! `torch.nn.init`: the schemes, their gains, and their use with candle's `VarBuilder`.
//!
//! [`Init`] is a scheme, which fills or makes a tensor. [`calculate_gain`] and [`fan_in_and_fan_out`] give its scale.
//! [`postponing`] skips the draws that a checkpoint is about to overwrite.

mod builder;
mod gain;
mod loading;
mod orthogonal;
mod postponed;
mod sample;
mod scheme;

pub use gain::{FanMode, Gain, Nonlinearity, calculate_gain, fan_in_and_fan_out};
pub(crate) use loading::load_built;
pub(crate) use postponed::{PostponedDraw, allocate, postponing, with_placeholders};
pub(crate) use sample::fill_like_linear;
pub use scheme::{
    ConstantOptions, DiracOptions, Init, KaimingOptions, NormalOptions, OrthogonalOptions, SparseOptions,
    TruncNormalOptions, UniformOptions, XavierOptions,
};
