//! Copies and arithmetic that several ops share.

use candle_core::{DType, Device, Layout, Result, Shape, Tensor, bail};

use super::kernel::Kernel;
use super::launch::Launch;
use crate::formula::{Map, Real, Row, RowMap, pass};
use crate::tensor::{Fresh, Order, Unwritten, check_same_device, check_same_dtype, contiguous_strides, with_size};

struct Same;

impl Map<1, 1, 0> for Same {
    const IS_IDENTITY: bool = true;

    #[inline(always)]
    fn apply<R: Real>(x: [R; 1], _: [R; 0]) -> [R; 1] {
        x
    }
}

pub(super) static CAST: Kernel = Kernel::map::<Same, _, _, _>();

/// A contiguous copy in `dtype`.
pub fn cast(x: &Tensor, dtype: DType) -> Result<Fresh> {
    cast_in(Order::RowMajor, x, dtype)
}

/// A copy in `dtype` that lies in `order`.
pub fn cast_in(order: Order, x: &Tensor, dtype: DType) -> Result<Fresh> {
    let [copy] = Launch::new("cast", &CAST, x).read(x)?.write_in(order, dtype).run()?;
    Ok(copy)
}

/// A contiguous copy of the elements that lie at `window` within the contiguous `whole`.
pub fn copy_window(whole: &Tensor, window: &Layout) -> Result<Fresh> {
    if whole.elem_count() == 0 {
        return Fresh::zeros(window.shape().clone(), whole.dtype(), whole.device());
    }
    let like = whole.flatten_all()?.narrow(0, 0, 1)?.reshape(())?.broadcast_as(window.shape())?;
    let [copy] = Launch::new("gather", &CAST, &like).read_within(whole, window)?.write(whole.dtype()).run()?;
    Ok(copy)
}

/// The result of a convolution or a pool, in the order in which the caller is to get it.
pub fn in_image_order(result: Fresh, like: &Tensor) -> Result<Fresh> {
    let dims = result.logical_dims();
    if result.order == Order::RowMajor || Order::of_images(&dims, like.device()) == Order::ChannelsLast {
        return Ok(result);
    }
    let lies_both_ways = dims[1] == 1 || dims[2..].iter().all(|&size| size == 1);
    if lies_both_ways {
        return Ok(result.with_shape(dims).stored_as(Order::RowMajor));
    }
    cast(&result.into_tensor(), like.dtype())
}

/// The values of `x` in `dtype`, channels last and with no gaps. They are copied only if they aren't so already.
pub fn channels_last(x: &Tensor, dtype: DType) -> Result<Tensor> {
    if x.dtype() == dtype && Order::ChannelsLast.holds(x) {
        return Ok(x.detach());
    }
    Ok(cast_in(Order::ChannelsLast, x, dtype)?.into_tensor())
}

/// The values of an untracked `x` in `dtype`, contiguous. They are copied only if they aren't so already.
pub fn dense(x: &Tensor, dtype: DType) -> Result<Tensor> {
    if x.dtype() == dtype && x.is_contiguous() { Ok(x.clone()) } else { Ok(cast(x, dtype)?.into_tensor()) }
}

/// An untracked `x` in a shape of the same size: a view if it is contiguous, and otherwise a copy.
pub fn reshaped(x: &Tensor, shape: impl Into<Shape>) -> Result<Tensor> {
    dense(x, x.dtype())?.reshape(shape.into())
}

/// The `parts`, which must agree in all but their sizes along `dim`, one after another.
pub fn concatenate(parts: &[&Tensor], dim: usize) -> Result<Fresh> {
    let Some(first) = parts.first() else { bail!("cat: there must be at least one tensor") };
    let mut dims = first.dims().to_vec();
    let mut starts = Vec::with_capacity(parts.len());
    let mut length = 0usize;
    for part in parts {
        let mut sizes = part.dims().iter().zip(&dims).enumerate();
        if dim >= dims.len() || part.rank() != dims.len() || sizes.any(|(axis, (a, b))| axis != dim && a != b) {
            bail!("cat: shapes {dims:?} and {:?} can't be joined along dim {dim}", part.dims())
        }
        check_same_dtype("cat", ("first tensor", first), ("other", part))?;
        check_same_device("cat", ("first tensor", first), ("other", part))?;
        starts.push(length);
        length = length.saturating_add(part.dims()[dim]);
    }
    dims[dim] = length;

    let follows_images = parts.iter().any(|part| Order::inherited(&[part]) == Order::ChannelsLast);
    let order = if follows_images { Order::ChannelsLast } else { Order::RowMajor };
    let strides = order.strides(&dims);
    let mut whole = Unwritten::new(order.stored(dims).into(), first.dtype(), first.device())?;
    for (part, start) in parts.iter().zip(starts) {
        copy_into(&mut whole, part, start * strides[dim], &strides)?;
    }
    // SAFETY: the parts lie end to end along `dim`, and each spans all other dimensions.
    Ok(unsafe { whole.assume_written() }.stored_as(order))
}

/// A contiguous tensor of `shape` that has `inner` from the coordinates `starts` on, and `value` around it.
pub fn surrounded(inner: &Tensor, value: f64, shape: &Shape, starts: &[usize]) -> Result<Fresh> {
    let strides = contiguous_strides(shape.dims());
    let mut whole = Unwritten::new(shape.clone(), inner.dtype(), inner.device())?;
    let placeholder = Fresh::placeholder(inner.device())?.into_tensor();
    // What is left to write, once both ends of each earlier dimension have been filled.
    let mut dims = shape.dims().to_vec();
    let mut offset = 0;
    for (dim, (&start, &size)) in starts.iter().zip(inner.dims()).enumerate() {
        let Some(after) = dims[dim].checked_sub(start + size) else { bail!("pad: the input doesn't fit {shape:?}") };
        for (first, count) in [(0, start), (start + size, after)] {
            let like = placeholder.broadcast_as(with_size(&dims, dim, count))?;
            let fill = Launch::new("pad", &FILL, &like).options(&[value]);
            fill.run_into(&mut whole, inner.dtype(), &[offset + first * strides[dim]], &strides)?;
        }
        dims[dim] = size;
        offset += start * strides[dim];
    }
    assert_eq!(dims, inner.dims());
    copy_into(&mut whole, inner, offset, &strides)?;
    // SAFETY: each element lies before or after `inner` along some first dimension, or else within it.
    Ok(unsafe { whole.assume_written() })
}

/// Writes `part` at `offset` and `strides` within `whole`, which has its dtype.
pub(super) fn copy_into(whole: &mut Unwritten, part: &Tensor, offset: usize, strides: &[usize]) -> Result<()> {
    Launch::new("copy", &CAST, part).read(part)?.run_into(whole, part.dtype(), &[offset], strides)
}

struct Constant;

impl Map<0, 1, 1> for Constant {
    #[inline(always)]
    fn apply<R: Real>(_: [R; 0], value: [R; 1]) -> [R; 1] {
        value
    }
}

static FILL: Kernel = Kernel::map::<Constant, _, _, _>();

/// A contiguous tensor of floats. On Metal, candle's `zeros` ends the command encoder and clears a whole pooled buffer.
pub fn filled(value: f64, shape: impl Into<Shape>, dtype: DType, device: &Device) -> Result<Tensor> {
    fresh_filled(value, shape.into(), dtype, device).map(Fresh::into_tensor)
}

pub fn fresh_filled(value: f64, shape: Shape, dtype: DType, device: &Device) -> Result<Fresh> {
    let like = Fresh::placeholder(device)?.into_tensor().broadcast_as(shape)?;
    let [values] = Launch::new("fill", &FILL, &like).options(&[value]).write(dtype).run()?;
    Ok(values)
}

struct Numbers;

impl RowMap<1, 0> for Numbers {
    const HAS_COLUMN_INDEX: bool = true;

    #[inline(always)]
    fn apply<R: Real>(row: &mut impl Row<R, 1>, _: [R; 0]) {
        pass!(row.write(|number| (number, [])));
    }
}

/// The floats from 0 to `count − 1`. candle's `arange` would upload them.
pub fn arange(count: usize, dtype: DType, device: &Device) -> Result<Tensor> {
    const KERNEL: Kernel = Kernel::rows::<Numbers, _, _>();
    let like = Fresh::placeholder(device)?.into_tensor().broadcast_as(count)?;
    let [numbers] = Launch::new("arange", &KERNEL, &like).write(dtype).run()?;
    Ok(numbers.into_tensor())
}

struct Plus;

impl Map<2, 1, 0> for Plus {
    #[inline(always)]
    fn apply<R: Real>([a, b]: [R; 2], _: [R; 0]) -> [R; 1] {
        [a + b]
    }
}

pub static PLUS: Kernel = Kernel::map_with_halves::<Plus, _, _, _>();

/// `a + b` in `dtype`, with `b` broadcast.
pub fn add(a: &Tensor, b: &Tensor, dtype: DType) -> Result<Fresh> {
    let [sum] = Launch::new("add", &PLUS, a).read(a)?.read(b)?.write_in(Order::inherited(&[a, b]), dtype).run()?;
    Ok(sum)
}

/// Adds `term`, broadcast, to `target` in place.
pub fn add_into(target: &Tensor, term: &Tensor) -> Result<()> {
    let [] = Launch::new("add", &PLUS, target).update(target)?.read(term)?.run()?;
    Ok(())
}

/// Adds `term` to the elements that lie at `window` within the contiguous `whole`, in place.
pub fn add_into_window(whole: &Tensor, window: &Layout, term: &Tensor) -> Result<()> {
    let [] = Launch::new("add", &PLUS, term).update_within(whole, window)?.read(term)?.run()?;
    Ok(())
}

struct Times;

impl Map<2, 1, 0> for Times {
    #[inline(always)]
    fn apply<R: Real>([a, b]: [R; 2], _: [R; 0]) -> [R; 1] {
        [a * b]
    }
}

pub static TIMES: Kernel = Kernel::map_with_halves::<Times, _, _, _>();

/// `a · b` in `dtype`, with `b` broadcast.
pub fn mul(a: &Tensor, b: &Tensor, dtype: DType) -> Result<Fresh> {
    let [product] = Launch::new("mul", &TIMES, a).read(a)?.read(b)?.write_in(Order::inherited(&[a, b]), dtype).run()?;
    Ok(product)
}

/// Multiplies `target` by `factor`, broadcast, in place.
pub fn mul_into(target: &Tensor, factor: &Tensor) -> Result<()> {
    let [] = Launch::new("mul", &TIMES, target).update(target)?.read(factor)?.run()?;
    Ok(())
}

struct Scaled;

impl Map<1, 1, 1> for Scaled {
    #[inline(always)]
    fn apply<R: Real>([x]: [R; 1], [factor]: [R; 1]) -> [R; 1] {
        [x * factor]
    }
}

pub static SCALED: Kernel = Kernel::map::<Scaled, _, _, _>();

/// `x · factor` in `dtype`.
pub fn scaled(x: &Tensor, factor: f64, dtype: DType) -> Result<Fresh> {
    let [product] = Launch::new("mul", &SCALED, x).options(&[factor]).read(x)?.write(dtype).run()?;
    Ok(product)
}
