//! candle's other methods, in terms of our functions. Without them, code that was written for candle would leave the
//! chain there, and go on with candle's methods unnoticed.

use candle_core::shape::Dim;
use candle_core::{D, Device, IndexOp, Result, Shape, Tensor, ToUsize2, bail};

use super::chain::Chain;
use crate::activation::{self, ELUOptions};
use crate::layer::{
    AvgPool2dOptions, Conv1dFuncOptions, Conv2dFuncOptions, MaxPool2dOptions, UpsampleOptions, functions,
};
use crate::ops::PadMode;

/// Each row is a method of candle's that is right as it is.
macro_rules! unchanged {
    ($($method:ident($($argument:ident: $type:ty),*);)*) => {$(
        #[doc = concat!("candle's own `", stringify!($method), "`.")]
        #[allow(clippy::disallowed_methods, reason = "the caller asks for it")]
        pub fn $method(&self, $($argument: $type),*) -> Result<Self> {
            self.0.$method($($argument),*).map(Self)
        }
    )*};
}

impl Chain {
    unchanged! {
        floor(); ceil(); round(); sign(); copy(); zeros_like(); ones_like();
        argmax(dim: impl Dim); argmax_keepdim(dim: impl Dim); argmin(dim: impl Dim); argmin_keepdim(dim: impl Dim);
        to_device(device: &Device);
    }

    /// candle's own indexing, as in `x.i((.., 0))`. For a tensor of ids, use [`index_select`](Self::index_select).
    pub fn i<T>(&self, index: T) -> Result<Self>
    where
        Tensor: IndexOp<T>,
    {
        self.0.i(index).map(Self)
    }

    /// The slice at `index` along the first dimension.
    pub fn get(&self, index: usize) -> Result<Self> {
        self.get_on_dim(0, index)
    }

    /// The slice at `index` along `dim`.
    pub fn get_on_dim(&self, dim: impl Dim, index: usize) -> Result<Self> {
        let dim = dim.to_index(self.shape(), "get_on_dim")?;
        self.narrow(dim, index, 1)?.squeeze(dim)
    }

    /// The dimensions from `first` to `last` as one.
    pub fn flatten(&self, first: impl Dim, last: impl Dim) -> Result<Self> {
        let (first, last) = (first.to_index(self.shape(), "flatten")?, last.to_index(self.shape(), "flatten")?);
        let dims = self.dims();
        let Some(merged) = dims.get(first..=last).filter(|_| first <= last) else {
            bail!("flatten: dim {first} comes after dim {last}")
        };
        self.reshape([&dims[..first], &[merged.iter().product()], &dims[last + 1..]].concat())
    }

    /// The tensor, broadcast along new first dimensions of these sizes.
    pub fn broadcast_left(&self, sizes: impl Into<Shape>) -> Result<Self> {
        self.expand([sizes.into().dims(), self.dims()].concat())
    }

    /// [`matmul`](Self::matmul), of two vectors.
    pub fn dot(&self, other: &Tensor) -> Result<Self> {
        self.dims1().and(other.dims1())?;
        self.matmul(other)
    }

    /// [`matmul`](Self::matmul), of a matrix and a vector.
    pub fn mv(&self, other: &Tensor) -> Result<Self> {
        self.dims2().and(other.dims1())?;
        self.matmul(other)
    }

    /// [`pad`](Self::pad) along one dimension, with zeros.
    pub fn pad_with_zeros(&self, dim: impl Dim, before: usize, after: usize) -> Result<Self> {
        self.pad_along(dim, [before, after], PadMode::Constant(0.0))
    }

    /// [`pad`](Self::pad) along one dimension, with the edge.
    pub fn pad_with_same(&self, dim: impl Dim, before: usize, after: usize) -> Result<Self> {
        self.pad_along(dim, [before, after], PadMode::Replicate)
    }

    fn pad_along(&self, dim: impl Dim, amounts: [usize; 2], mode: PadMode) -> Result<Self> {
        let later = D::Minus1.to_index(self.shape(), "pad")? - dim.to_index(self.shape(), "pad")?;
        let amounts = amounts.map(|amount| amount.try_into().unwrap_or(isize::MAX));
        self.pad(&[&vec![0; 2 * later][..], &amounts].concat(), mode)
    }

    /// See [`elu`](crate::elu).
    pub fn elu(&self, alpha: f64) -> Result<Self> {
        activation::elu(self, ELUOptions::default().alpha(alpha)).map(Self)
    }

    /// See [`conv1d`](crate::functional::conv1d).
    pub fn conv1d(
        &self,
        kernel: &Tensor,
        padding: usize,
        stride: usize,
        dilation: usize,
        groups: usize,
    ) -> Result<Self> {
        let options = Conv1dFuncOptions::default().padding(padding).stride(stride).dilation(dilation).groups(groups);
        functions::conv1d(self, kernel, None, options).map(Self)
    }

    /// See [`conv2d`](crate::functional::conv2d).
    pub fn conv2d(
        &self,
        kernel: &Tensor,
        padding: usize,
        stride: usize,
        dilation: usize,
        groups: usize,
    ) -> Result<Self> {
        let options = Conv2dFuncOptions::default().padding(padding).stride(stride).dilation(dilation).groups(groups);
        functions::conv2d(self, kernel, None, options).map(Self)
    }

    /// See [`avg_pool2d`](crate::functional::avg_pool2d).
    pub fn avg_pool2d(&self, size: impl ToUsize2) -> Result<Self> {
        let size = size.to_usize2();
        self.avg_pool2d_with_stride(size, size)
    }

    /// The same, with a stride.
    pub fn avg_pool2d_with_stride(&self, size: impl ToUsize2, stride: impl ToUsize2) -> Result<Self> {
        functions::avg_pool2d(self, AvgPool2dOptions::new(pair(size)).stride(pair(stride))).map(Self)
    }

    /// See [`max_pool2d`](crate::functional::max_pool2d).
    pub fn max_pool2d(&self, size: impl ToUsize2) -> Result<Self> {
        let size = size.to_usize2();
        self.max_pool2d_with_stride(size, size)
    }

    /// The same, with a stride.
    pub fn max_pool2d_with_stride(&self, size: impl ToUsize2, stride: impl ToUsize2) -> Result<Self> {
        functions::max_pool2d(self, MaxPool2dOptions::new(pair(size)).stride(pair(stride))).map(Self)
    }

    /// See [`interpolate`](crate::functional::interpolate).
    pub fn upsample_nearest1d(&self, length: usize) -> Result<Self> {
        self.dims3()?;
        functions::interpolate(self, UpsampleOptions::default().size(length)).map(Self)
    }

    /// See [`interpolate`](crate::functional::interpolate).
    pub fn upsample_nearest2d(&self, height: usize, width: usize) -> Result<Self> {
        functions::interpolate(self, UpsampleOptions::default().size([height, width])).map(Self)
    }
}

fn pair(sizes: impl ToUsize2) -> [usize; 2] {
    sizes.to_usize2().into()
}
