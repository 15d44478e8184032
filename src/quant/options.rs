//! How float weights are quantised.

use candle_core::{Result, Tensor};

use crate::backend::{Format, QuantizedWeight};
use crate::config::{options, require};
use crate::tensor::upload;

options! {
    /// The settings of MLX's [affine](Format::Affine) format, as `mlx.core.quantize` has them.
    #[derive(Copy)]
    QuantizeOptions {
        /// The size of a code.
        bits: usize = 4,
        /// How many neighbours in a row share a scale and a bias.
        group_size: usize = 64,
    }
    check {
        require!(Format::AFFINE_BITS.contains(&bits), bits, "4 or 8");
        require!(Format::AFFINE_GROUP_SIZES.contains(&group_size), group_size, "32, 64 or 128");
    }
}

impl QuantizeOptions {
    /// Whether a weight of this shape can be cut into groups.
    pub(super) fn fits(&self, dims: &[usize]) -> bool {
        matches!(*dims, [rows, columns] if rows > 0 && columns > 0 && columns.is_multiple_of(self.group_size))
    }

    /// `values` as codes, which compute in the dtype and on the device of `like`.
    pub(super) fn apply(&self, values: &Tensor, like: &Tensor) -> Result<QuantizedWeight> {
        let weight = QuantizedWeight::affine(values, self.bits, self.group_size)?;
        weight.with_dtype(like.dtype()).map_parts(|part| upload(part, like.device()))
    }
}
