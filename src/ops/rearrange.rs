//! Copies of a tensor whose slices repeat, or come in another order.

use candle_core::shape::{Dim, Dims};
use candle_core::{Device, Error, Result, Shape, Tensor, bail};

use super::broadcast::broadcast_to;
use super::indexing::slice_places;
use super::integers::of_integers;
use super::places;
use super::views::{contiguous, permute, reshape, with_unit_dims};
use crate::autograd::{Op, Term};
use crate::backend::{self, concatenate};
use crate::tensor::{broadcast_shape, collected, upload};

/// `x` tiled `counts` times along each dimension. More counts than dimensions add leading ones, and fewer leave the
/// last dimensions as they are.
pub fn repeat(x: &Tensor, counts: impl Into<Shape>) -> Result<Tensor> {
    tiled(x, counts.into().dims())
}

fn tiled(x: &Tensor, counts: &[usize]) -> Result<Tensor> {
    const NAME: &str = "repeat";
    if x.dtype().is_int() {
        return of_integers(NAME, x, x.dtype(), &|x| tiled(x, counts));
    }
    let sizes = [&vec![1; counts.len().saturating_sub(x.rank())], x.dims()].concat();
    let pairs =
        Vec::from_iter(counts.iter().chain(std::iter::repeat(&1)).zip(sizes).map(|(&count, size)| [count, size]));
    let tiles = broadcast_shape(NAME, &[pairs.as_flattened()])?;
    let tile = with_unit_dims(NAME, x, &Vec::from_iter(pairs.iter().flat_map(|&[_, size]| [1, size])))?;
    reshape(&broadcast_to(&tile, &tiles, x.dtype())?, Vec::from_iter(pairs.iter().map(|[count, size]| count * size)))
}

/// `x` in reverse order along each of `dims`.
pub fn flip(x: &Tensor, dims: &[usize]) -> Result<Tensor> {
    let dims = dims.to_indexes(x.shape(), "flip")?;
    dims.into_iter().try_fold(x.clone(), |x, dim| reversed(&x, dim))
}

fn reversed(x: &Tensor, dim: usize) -> Result<Tensor> {
    const NAME: &str = "flip";
    Op::new(NAME, &[x])?
        .record(backend::reversed(NAME, x, dim)?, move |grad| Ok(vec![Some(Term::made_by_op(reversed(&grad, dim)?))]))
}

/// `x` moved `shift` places on along `dim`. What leaves at one end comes back at the other.
pub fn roll(x: &Tensor, shift: i32, dim: impl Dim) -> Result<Tensor> {
    rolled(x, shift.into(), dim.to_index(x.shape(), "roll")?)
}

fn rolled(x: &Tensor, shift: i64, dim: usize) -> Result<Tensor> {
    let length = x.dim(dim)?;
    let moved = shift.checked_rem_euclid(length as i64).unwrap_or(0) as usize;
    if moved == 0 {
        return contiguous(x);
    }
    if x.dtype().is_int() {
        return select("roll", x, dim, length, |position| (position + length - moved) % length);
    }
    let values = x.detach();
    let parts = [&values.narrow(dim, length - moved, moved)?, &values.narrow(dim, 0, length - moved)?];
    Op::new("roll", &[x])?
        .record(concatenate(&parts, dim)?, move |grad| Ok(vec![Some(Term::made_by_op(rolled(&grad, -shift, dim)?))]))
}

/// The windows of `size` slices along `dim`, `step` apart. `dim` then counts the windows, and a new last dimension runs
/// along each. It is a copy.
pub fn unfold(x: &Tensor, dim: impl Dim, size: usize, step: usize) -> Result<Tensor> {
    windows(x, dim.to_index(x.shape(), "unfold")?, size, step)
}

fn windows(x: &Tensor, dim: usize, size: usize, step: usize) -> Result<Tensor> {
    const NAME: &str = "unfold";
    let Some(room) = x.dim(dim)?.checked_sub(size).filter(|_| step > 0) else {
        bail!("{NAME}: dim {dim} of shape {:?} has no windows of size {size} and step {step}", x.dims())
    };
    let count = room / step + 1;
    let shape = broadcast_shape(NAME, &[&[&x.dims()[..dim], &[count, size], &x.dims()[dim + 1..]].concat()])?;
    let slices = select(NAME, x, dim, count * size, |position| position / size * step + position % size)?;
    let window_last = Vec::from_iter((0..shape.rank()).filter(|&other| other != dim + 1).chain([dim + 1]));
    contiguous(&permute(&reshape(&slices, shape)?, window_last)?)
}

/// `count` slices of `x` along `dim`. `source` gives each one's position in `x`.
pub fn select(
    name: &'static str,
    x: &Tensor,
    dim: usize,
    count: usize,
    source: impl Fn(usize) -> usize,
) -> Result<Tensor> {
    let ids = ids_on(name, x.device(), (0..count).map(|position| source(position) as i64))?;
    places::read(&slice_places(name, x, &ids, dim)?, x)
}

/// A vector of ids that the host has worked out.
pub fn ids_on(name: &str, device: &Device, ids: impl ExactSizeIterator<Item = i64>) -> Result<Tensor> {
    let count = ids.len();
    let ids = collected(ids).map_err(|cause| Error::msg(format!("{name}: {cause}")))?;
    upload(&Tensor::from_vec(ids, count, &Device::Cpu)?, device)
}
