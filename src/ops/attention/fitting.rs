//! Checks the caller's tensors and broadcasts them to each other, and reduces gradients to the inputs' shapes.

use candle_core::{D, DType, Result, Shape, Tensor, bail};

use crate::autograd::{Gradient, Term};
use crate::backend::attention::{Attention, Band, MAX_LENGTH, NAME};
use crate::backend::{cast, reshaped, sum_rows, sum_to_shape};
use crate::tensor::{Nesting, check_float, check_same_device, check_same_dtype, check_size};

/// Checks and broadcasts the inputs, for attention with no band and no dropout. The result always has a dimension of
/// heads, even if the inputs have none.
pub fn fit(query: &Tensor, key: &Tensor, value: &Tensor, mask: Option<&Tensor>, enable_gqa: bool) -> Result<Attention> {
    check_operands(query, key, value, mask)?;
    let given_rank = query.rank().max(key.rank()).max(value.rank());
    let [key, value] = if enable_gqa { with_equal_heads(query, key, value)? } else { [key.clone(), value.clone()] };
    let [query, key, value] = broadcast([query, &key, &value], given_rank.max(3), enable_gqa)?;

    let scale = 1.0 / (query.dim(D::Minus1)?.max(1) as f64).sqrt();
    let band = Band { first: -(MAX_LENGTH as isize), last: MAX_LENGTH as isize };
    let mut job = Attention { query, key, value, mask: None, zeros_hide: true, scale, band, dropout: None };
    let scores = job.dims_with(job.queries(), job.keys());
    check_size(&scores)?;
    if let Some(mask) = mask {
        let scores = &scores[scores.len() - given_rank..];
        if mask.layout().broadcast_as(scores).is_err() {
            bail!("{NAME}: a mask of shape {:?} doesn't broadcast to the scores' {scores:?}", mask.dims())
        }
        job.mask = Some(with_rank(mask, job.query.rank())?);
    }
    Ok(job)
}

/// The gradient of an input of `shape`: sums over any repeated heads and broadcast dimensions, then rounds once.
pub fn input_gradient(mut sum: Tensor, shape: &Shape, dtype: DType) -> Result<Term> {
    if let &[.., heads, _, _] = shape.dims()
        && heads != 1
        && heads != sum.dims()[sum.rank() - 3]
    {
        sum = fold_heads(&sum, heads)?;
    }
    if sum.shape() != shape {
        return Ok(sum_to_shape(&sum, shape, dtype)?.into());
    }
    if sum.dtype() == dtype {
        return Ok(Gradient::exclusive(sum).into());
    }
    let nesting = Nesting::of(&sum);
    let rounded = cast(&nesting.stored_view(&sum)?, dtype)?.into_tensor();
    Ok(Gradient::exclusive(nesting.logical_view(&rounded)?).into())
}

fn check_operands(query: &Tensor, key: &Tensor, value: &Tensor, mask: Option<&Tensor>) -> Result<()> {
    check_float(NAME, query.dtype())?;
    for (role, tensor) in [("query", query), ("key", key), ("value", value)] {
        let &[.., length, _] = tensor.dims() else {
            bail!("{NAME}: the {role} must have a length and a size, but has shape {:?}", tensor.dims())
        };
        if length > MAX_LENGTH {
            bail!("{NAME}: the {role} has {length} positions, which is more than the limit of {MAX_LENGTH}")
        }
        check_same_dtype(NAME, ("query", query), (role, tensor))?;
        check_same_device(NAME, ("query", query), (role, tensor))?;
    }
    if query.dim(D::Minus1)? != key.dim(D::Minus1)? {
        bail!("{NAME}: the query {:?} and the key {:?} must have the same last size", query.dims(), key.dims())
    }
    if key.dim(D::Minus2)? != value.dim(D::Minus2)? {
        bail!("{NAME}: the key {:?} and the value {:?} must have the same length", key.dims(), value.dims())
    }
    mask.map_or(Ok(()), |mask| check_mask(NAME, "mask", mask, query))
}

pub fn check_mask(name: &str, role: &str, mask: &Tensor, query: &Tensor) -> Result<()> {
    if mask.dtype() != DType::U8 && check_float(name, mask.dtype()).is_err() {
        bail!("{name}: the {role} must be u8 or a float, but has dtype {}", mask.dtype().as_str())
    }
    check_same_device(name, ("query", query), (role, mask))
}

/// The key and the value with one number of heads, which divides the query's.
fn with_equal_heads(query: &Tensor, key: &Tensor, value: &Tensor) -> Result<[Tensor; 2]> {
    let (&[.., heads, _, _], &[.., key_heads, _, _], &[.., value_heads, _, _]) =
        (query.dims(), key.dims(), value.dims())
    else {
        bail!("{NAME}: with enable_gqa, the query, the key and the value must each have a dimension of heads")
    };
    if !heads.is_multiple_of(key_heads) || !heads.is_multiple_of(value_heads) {
        bail!("{NAME}: the key's {key_heads} heads and the value's {value_heads} must divide the query's {heads}")
    }
    if key_heads == value_heads || [key_heads, value_heads].contains(&1) || heads == 0 {
        return Ok([key.clone(), value.clone()]);
    }
    Ok([repeat_heads(key, heads)?, repeat_heads(value, heads)?])
}

/// An untracked copy.
fn repeat_heads(x: &Tensor, heads: usize) -> Result<Tensor> {
    let dim = x.rank() - 3;
    let mut dims = x.dims().to_vec();
    dims.insert(dim + 1, heads / x.dim(dim)?);
    check_size(&dims)?;
    let copies = x.detach().unsqueeze(dim + 1)?.broadcast_as(dims)?;
    reshaped(&copies, [&x.dims()[..dim], &[heads], &x.dims()[dim + 1..]].concat())
}

/// The reverse of [`repeat_heads`], for a gradient.
fn fold_heads(sum: &Tensor, heads: usize) -> Result<Tensor> {
    let dim = sum.rank() - 3;
    let samples = &sum.dims()[..dim];
    let matrix = &sum.dims()[dim + 1..];
    let copies = reshaped(sum, [samples, &[heads, sum.dim(dim)? / heads], matrix].concat())?;
    Ok(sum_rows(&copies, dim + 1, sum.dtype())?.with_shape([samples, &[heads], matrix].concat()).into_tensor())
}

/// An untracked view with more dimensions in front.
fn with_rank(x: &Tensor, rank: usize) -> Result<Tensor> {
    (x.rank()..rank).try_fold(x.detach(), |x, _| x.unsqueeze(0))
}

/// Untracked views as [`Attention`] takes them. A single key head is not broadcast: all query heads share it.
fn broadcast(given: [&Tensor; 3], rank: usize, enable_gqa: bool) -> Result<[Tensor; 3]> {
    let [query, key, value] = given.map(|tensor| with_rank(tensor, rank));
    let tensors = [query?, key?, value?];
    let mut dims = tensors.each_ref().map(|tensor| tensor.dims().to_vec());
    for dim in 0..rank - 2 {
        let sizes = dims.each_ref().map(|dims| dims[dim]);
        let is_heads = dim == rank - 3;
        // Grouped heads have been checked against the query's.
        let is_grouped = is_heads && (enable_gqa || sizes[1..] == [1, 1]);
        let agreeing = if is_grouped { 1..3 } else { 0..3 };
        let agreeing_sizes = &sizes[agreeing.clone()];
        let size = agreeing_sizes.iter().copied().find(|&size| size != 1).unwrap_or(1);
        if agreeing_sizes.iter().any(|&other| other != 1 && other != size) {
            let [query, key, value] = given.map(Tensor::dims);
            let hint = if is_heads && sizes[0] > sizes[1] { "; for grouped queries, set enable_gqa" } else { "" };
            bail!("{NAME}: the query {query:?}, the key {key:?} and the value {value:?} don't broadcast{hint}")
        }
        dims[agreeing].iter_mut().for_each(|dims| dims[dim] = size);
    }
    dims.iter().try_for_each(|dims| check_size(dims))?;
    let [query, key, value] = [0, 1, 2].map(|index| tensors[index].broadcast_as(&dims[index][..]));
    Ok([query?, key?, value?])
}
