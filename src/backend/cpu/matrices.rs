//! A tensor on the CPU as a stack of matrices, which threads may share.

use std::marker::PhantomData;

use candle_core::{DType, Layout, Result, Storage, Tensor, bail};

use super::stage::Tile;
use crate::tensor::{StorageMut, bytes_of};

/// All its elements are within its storage, which stays borrowed.
pub struct Matrices<'a> {
    first: Tile,
    /// The size and the stride of each dimension but the last two.
    leading: Vec<(usize, usize)>,
    borrow: PhantomData<&'a [u8]>,
}

// SAFETY: it is only addresses. Whoever follows them answers for that.
unsafe impl Sync for Matrices<'_> {}

impl<'a> Matrices<'a> {
    /// Those of a `tensor` that lies in `storage`, to be read.
    pub fn reading(name: &str, tensor: &Tensor, storage: &'a Storage) -> Result<Self> {
        let Storage::Cpu(storage) = storage else { bail!("{name}: a tensor is not on the CPU") };
        let bytes = bytes_of(storage)?;
        Self::within(name, (bytes.as_ptr().cast_mut(), bytes.len()), tensor.layout(), tensor.dtype())
    }

    pub fn writing(name: &str, layout: &Layout, dtype: DType, storage: &'a mut StorageMut) -> Result<Self> {
        let Some(buffer) = storage.host_bytes() else { bail!("{name}: a tensor is not on the CPU") };
        Self::within(name, buffer, layout, dtype)
    }

    fn within(name: &str, (start, bytes): (*mut u8, usize), layout: &Layout, dtype: DType) -> Result<Self> {
        let dims = Vec::from_iter(layout.dims().iter().copied().zip(layout.stride().iter().copied()));
        let [ref leading @ .., (rows, row_stride), (columns, column_stride)] = dims[..] else {
            bail!("{name}: a tensor of shape {:?} holds no matrix", layout.dims())
        };
        let last = || layout.start_offset() + dims.iter().map(|(size, stride)| (size - 1) * stride).sum::<usize>();
        if !layout.dims().contains(&0) && last() >= bytes / dtype.size_in_bytes() {
            bail!("{name}: a tensor's shape reaches past its stored elements")
        }
        let start = start.wrapping_add(layout.start_offset() * dtype.size_in_bytes());
        let first = Tile { start, dtype, rows, columns, row_stride, column_stride };
        Ok(Self { first, leading: leading.into(), borrow: PhantomData })
    }

    pub fn count(&self) -> usize {
        self.leading.iter().map(|(size, _)| size).product()
    }

    /// The matrices are counted in row-major order.
    pub fn matrix(&self, mut index: usize) -> Tile {
        let mut offset = 0;
        let Some(((_, outermost), inner)) = self.leading.split_first() else { return self.first };
        for (size, stride) in inner.iter().rev() {
            offset += index % size * stride;
            index /= size;
        }
        self.first.moved_by(offset + index * outermost)
    }
}
