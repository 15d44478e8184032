//! The dimensions that a reduction runs over.

use candle_core::shape::Dims;
use candle_core::{Result, Shape, Tensor};

use super::views::reshape;

pub struct Axes {
    /// The function's, for errors.
    pub name: &'static str,
    /// The input's shape, with a size of 1 along each axis.
    pub kept: Shape,
    /// The result's shape.
    shape: Shape,
    /// The number of terms in each result.
    pub terms: usize,
}

impl Axes {
    /// For a result without these dimensions.
    pub fn new(name: &'static str, x: &Tensor, dims: impl Dims) -> Result<Self> {
        Ok(Self::of(name, x, &dims.to_indexes(x.shape(), name)?))
    }

    /// For one that keeps them, with a size of 1.
    pub fn keepdim(name: &'static str, x: &Tensor, dims: impl Dims) -> Result<Self> {
        Self::new(name, x, dims).map(|axes| Self { shape: axes.kept.clone(), ..axes })
    }

    pub fn all(name: &'static str, x: &Tensor) -> Self {
        Self { kept: ().into(), ..Self::of(name, x, &Vec::from_iter(0..x.rank())) }
    }

    fn of(name: &'static str, x: &Tensor, axes: &[usize]) -> Self {
        let sizes = x.dims().iter().enumerate();
        let kept = sizes.clone().map(|(axis, &size)| if axes.contains(&axis) { 1 } else { size });
        let others = sizes.filter(|(axis, _)| !axes.contains(axis)).map(|(_, &size)| size);
        let terms = axes.iter().map(|&axis| x.dims()[axis]).product();
        Self { name, kept: Vec::from_iter(kept).into(), shape: Vec::from_iter(others).into(), terms }
    }

    /// The result, from one in the shape [`kept`](Self::kept).
    pub fn finish(&self, kept: Tensor) -> Result<Tensor> {
        if self.kept == self.shape { Ok(kept) } else { reshape(&kept, &self.shape) }
    }
}
