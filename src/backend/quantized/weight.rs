//! The tensors of one quantised matrix.

use candle_core::{DType, Device, Result, Tensor};

use super::format::{Encoding, Format};
use crate::tensor::check_float;

/// A frozen matrix of 4-bit or 8-bit codes, which a [`Linear`](crate::Linear) or an [`Embedding`](crate::Embedding)
/// holds in the place of floats. A clone shares its tensors.
#[derive(Clone, Debug)]
pub struct QuantizedWeight {
    pub(super) encoding: Encoding,
    /// They have passed the encoding's check, and are on one device.
    pub(super) parts: Vec<Tensor>,
    dtype: DType,
}

impl QuantizedWeight {
    /// `parts` are in the order of the format's names.
    pub(crate) fn from_parts(encoding: Encoding, parts: Vec<Tensor>, dtype: DType) -> Result<Self> {
        check_float("a quantised weight", dtype)?;
        encoding.check(&parts)?;
        Ok(Self { encoding, parts, dtype })
    }

    /// Its format.
    pub fn format(&self) -> Format {
        self.encoding.format
    }

    /// The rows and the columns of the matrix that it stands for.
    pub fn dims(&self) -> &[usize; 2] {
        &self.encoding.dims
    }

    /// The dtype that its layer computes in. A cast of the layer changes that, and none of the stored tensors.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// Its device.
    pub fn device(&self) -> &Device {
        self.codes().device()
    }

    pub(crate) fn codes(&self) -> &Tensor {
        &self.parts[0]
    }

    pub(crate) fn parts(&self) -> &[Tensor] {
        &self.parts
    }

    /// Each with its name within the layer.
    pub(crate) fn named_parts(&self) -> impl Iterator<Item = (&'static str, &Tensor)> {
        self.format().part_names().iter().copied().zip(&self.parts)
    }

    /// The same matrix in other tensors. `change` must give them all on one device.
    pub(crate) fn map_parts(&self, change: impl Fn(&Tensor) -> Result<Tensor>) -> Result<Self> {
        Self::from_parts(self.encoding, self.parts.iter().map(change).collect::<Result<_>>()?, self.dtype)
    }

    /// `dtype` must be a float.
    pub(crate) fn with_dtype(&self, dtype: DType) -> Self {
        Self { dtype, ..self.clone() }
    }
}
