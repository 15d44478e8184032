//! Every family that can be built from a small config, or has a small preset.

mod audio;
mod decoders;
mod diffusion;
mod encoders;
mod multimodal;
mod vision;

use super::models;

pub fn all() -> crate::Families {
    [decoders::all(), encoders::all(), vision::all(), audio::all(), multimodal::all(), diffusion::all()].concat()
}
