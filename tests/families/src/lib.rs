//! The model families of candle-transformers, at small sizes.
//!
//! The files in `small/` build them. They are compiled once for each build of candle-transformers.

#![allow(clippy::duplicate_mod)]

pub mod inputs;

use candle_core::{Result, Tensor};
use candle_layers::nn::VarBuilder;

/// Builds a model, and gives its output for a fixed input.
pub type Run = fn(VarBuilder<'static>) -> Result<Tensor>;
pub type Families = Vec<(&'static str, Run)>;

/// A list of `name => |vb| output`.
macro_rules! families {
    ($($name:ident => $run:expr,)*) => {
        vec![$((stringify!($name), $run as $crate::Run)),*]
    };
}

macro_rules! small_models {
    ($module:ident) => {
        #[path = "small"]
        pub mod $module {
            use ::$module::models;

            mod audio;
            mod decoders;
            mod diffusion;
            mod encoders;
            mod multimodal;
            mod vision;

            pub fn all() -> crate::Families {
                [decoders::all, encoders::all, vision::all, audio::all, multimodal::all, diffusion::all]
                    .map(|all| all())
                    .concat()
            }
        }
    };
}

small_models!(ported);
small_models!(stock);
