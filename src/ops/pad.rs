//! Padding, and cropping.

use candle_core::{Result, Tensor, bail};

use super::integers::of_integers;
use super::rearrange::select;
use super::views::{narrow, reshape};
use crate::autograd::{Gradient, Op};
use crate::backend::surrounded;
use crate::tensor::{broadcast_shape, check_finite_in, check_float};

const NAME: &str = "pad";
/// Up to this height and width, an id for each pixel costs less than a second pass.
const SMALL_SIZE: usize = 64;

/// What [`pad`] adds.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum PadMode {
    /// This number.
    Constant(f64),
    /// The input's mirror image, without its edge.
    Reflect,
    /// The edge.
    Replicate,
    /// The input's other end.
    Circular,
}

/// `x` with more slices at its ends, or for a negative amount fewer. As in PyTorch, the `amounts` go before and after
/// the last dimension, then before and after the one before it, and so on.
pub fn pad(x: &Tensor, amounts: &[isize], mode: PadMode) -> Result<Tensor> {
    let (pairs, []) = amounts.as_chunks() else { bail!("{NAME}: the amounts {amounts:?} must come in pairs") };
    if pairs.len() > x.rank() {
        bail!("{NAME}: the amounts {amounts:?} are for more dimensions than shape {:?} has", x.dims())
    }
    let ends = (0..x.rank()).rev().zip(pairs).map(|(dim, &amounts)| Ends::new(x, dim, amounts));
    let ends: Vec<Ends> = ends.collect::<Result<_>>()?;
    let is_small = |ends: &Ends| ends.amounts != [0; 2] && ends.size.max(x.dims()[ends.dim]) <= SMALL_SIZE;
    match (mode, &ends[..]) {
        (PadMode::Constant(value), _) => with_constant(x, &ends, value),
        (_, [columns, rows]) if is_small(rows) && is_small(columns) => with_frame(x, [rows, columns], mode),
        _ => ends
            .iter()
            .filter(|ends| ends.amounts != [0; 2])
            .try_fold(x.clone(), |x, ends| select(NAME, &x, ends.dim, ends.size, ends.sources(&x, mode)?)),
    }
}

/// Pads the last two dimensions in one pass.
fn with_frame(x: &Tensor, [rows, columns]: [&Ends; 2], mode: PadMode) -> Result<Tensor> {
    let (row_of, column_of) = (rows.sources(x, mode)?, columns.sources(x, mode)?);
    let (planes, &[height, width]) = x.dims().split_last_chunk().expect("two dimensions are padded");
    let pixels = reshape(x, [planes, &[height * width]].concat())?;
    let source = |pixel: usize| row_of(pixel / columns.size) * width + column_of(pixel % columns.size);
    let padded = select(NAME, &pixels, planes.len(), rows.size * columns.size, source)?;
    reshape(&padded, [planes, &[rows.size, columns.size]].concat())
}

/// How one dimension is padded.
struct Ends {
    dim: usize,
    amounts: [isize; 2],
    /// The result's.
    size: usize,
}

impl Ends {
    fn new(x: &Tensor, dim: usize, amounts @ [before, after]: [isize; 2]) -> Result<Self> {
        let Ok(size) = usize::try_from(x.dim(dim)? as i128 + before as i128 + after as i128) else {
            bail!("{NAME}: the amounts {amounts:?} leave dim {dim} of shape {:?} no size", x.dims())
        };
        Ok(Self { dim, amounts, size })
    }

    /// The input's slices that stay, as a start and a count.
    fn cropped(&self, x: &Tensor) -> Result<(usize, usize)> {
        let [start, from_end] = self.amounts.map(|amount| amount.min(0).unsigned_abs());
        match x.dim(self.dim)?.checked_sub(start.saturating_add(from_end)) {
            Some(count) => Ok((start, count)),
            None => {
                bail!("{NAME}: the amounts {:?} crop more than dim {} of {:?} has", self.amounts, self.dim, x.dims())
            }
        }
    }

    /// Gives the slice of the input that each of the result's is.
    fn sources(&self, x: &Tensor, mode: PadMode) -> Result<impl Fn(usize) -> usize + use<>> {
        // As in PyTorch, only what wraps around is taken from the cropped input.
        let (start, length) = if mode == PadMode::Circular { self.cropped(x)? } else { (0, x.dim(self.dim)?) };
        let (start, length) = (start as isize, length as isize);
        let most = match mode {
            PadMode::Reflect => length - 1,
            PadMode::Replicate if length > 0 => isize::MAX,
            _ => length,
        };
        if let Some(amount) = self.amounts.into_iter().find(|&amount| amount > most) {
            bail!("{NAME}: {mode:?} can pad a size of {length} by at most {}, not {amount}", most.max(0))
        }
        let [before, _] = self.amounts;
        Ok(move |position: usize| {
            let place = (position as isize).saturating_sub(before);
            let source = match mode {
                PadMode::Reflect => length - 1 - (length - 1 - place.abs()).abs(),
                PadMode::Replicate => place.clamp(0, length - 1),
                _ => start + (place - start).rem_euclid(length),
            };
            source as usize
        })
    }
}

fn with_constant(x: &Tensor, ends: &[Ends], value: f64) -> Result<Tensor> {
    if x.dtype().is_int() {
        return of_integers(NAME, x, x.dtype(), &|x| with_constant(x, ends, value));
    }
    check_float(NAME, x.dtype())?;
    check_finite_in(NAME, value, x.dtype())?;
    let mut inner = x.clone();
    let mut dims = x.dims().to_vec();
    let mut starts = vec![0; x.rank()];
    for ends in ends {
        let (start, count) = ends.cropped(x)?;
        if count < dims[ends.dim] {
            inner = narrow(&inner, ends.dim, start, count)?;
        }
        dims[ends.dim] = ends.size;
        starts[ends.dim] = ends.amounts[0].max(0) as usize;
    }
    let padded = surrounded(&inner, value, &broadcast_shape(NAME, &[&dims])?, &starts)?;
    let sizes = inner.dims().to_vec();
    Op::new(NAME, &[&inner])?.record(padded, move |grad| {
        let inner =
            (0..sizes.len()).try_fold(grad.into_tensor(), |grad, dim| grad.narrow(dim, starts[dim], sizes[dim]))?;
        Ok(vec![Some(Gradient::shared(inner).into())])
    })
}
