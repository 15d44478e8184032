//! Tensors of integers, as operands, ids and masks.

use anyhow::Result;
use candle_core::{DType, Tensor};
use candle_layers::functional as f;

use crate::CPU;
use crate::common::*;

const INTEGERS: [DType; 5] = [DType::U8, DType::U32, DType::I16, DType::I32, DType::I64];

type Function = fn(&Tensor) -> candle_core::Result<Tensor>;

fn matrix(dtype: DType) -> Tensor {
    vector(&[3.0, 1.0, 2.0, 5.0], CPU, dtype).reshape((2, 2)).unwrap()
}

/// `[1, 0]` in the dtype of `x`, to serve as ids, a mask or an operand.
fn row(x: &Tensor) -> Tensor {
    vector(&[1.0, 0.0], CPU, x.dtype())
}

fn rows(x: &Tensor) -> Tensor {
    row(x).repeat((2, 1)).unwrap()
}

/// With what each makes of the matrix.
#[rustfmt::skip]
const KEEP_THE_DTYPE: &[(&str, Function, &[u8])] = &[
    ("add", |x| f::add(x, row(x)), &[4, 1, 3, 5]),
    ("sub", |x| f::sub(x, 1.0), &[2, 0, 1, 4]),
    ("mul", |x| f::mul(x, x), &[9, 1, 4, 25]),
    ("maximum", |x| f::maximum(x, 2.0), &[3, 2, 2, 5]),
    ("minimum", |x| f::minimum(x, row(x)), &[1, 0, 1, 0]),
    ("clamp", |x| f::clamp(x, 2.0, 4.0), &[3, 2, 2, 4]),
    ("where_cond", |x| f::where_cond(&row(x), x, 7.0), &[3, 7, 2, 7]),
    ("masked_fill", |x| f::masked_fill(x, &row(x), 7.0), &[7, 1, 7, 5]),
    ("max", |x| f::max(x, 0), &[3, 5]),
    ("min", |x| f::min(x, 1), &[1, 2]),
    ("max_all", f::max_all, &[5]),
    ("gather", |x| f::gather(x, &rows(x), 0), &[2, 1, 2, 1]),
    ("index_select", |x| f::index_select(x, &row(x), 0), &[2, 5, 3, 1]),
    ("scatter", |x| f::scatter(x, &rows(x), x, 1), &[1, 3, 5, 2]),
    ("scatter_add", |x| f::scatter_add(x, &rows(x), x, 0), &[3, 7, 7, 5]),
    ("index_add", |x| f::index_add(x, &row(x), x, 0), &[5, 6, 5, 6]),
    ("sort_last_dim", |x| Ok(f::sort_last_dim(x, true)?.0), &[1, 3, 2, 5]),
    ("topk", |x| Ok(f::topk(x, 1, 0)?.0), &[3, 5]),
    ("one_hot", |x| f::one_hot(&row(x), 3, x.dtype()), &[0, 1, 0, 1, 0, 0]),
    ("tril", |x| f::tril(x, 0), &[3, 0, 2, 5]),
    ("triu", |x| f::triu(x, 1), &[0, 1, 0, 0]),
    ("contiguous", |x| f::contiguous(&f::t(x)?), &[3, 2, 1, 5]),
    ("permute", |x| f::flatten_all(&f::permute(x, (1, 0))?), &[3, 2, 1, 5]),
    ("expand", |x| f::expand(&f::unsqueeze(&row(x), 1)?, (2, 2)), &[1, 1, 0, 0]),
    ("repeat", |x| f::repeat(x, (1, 2)), &[3, 1, 3, 1, 2, 5, 2, 5]),
    ("flip", |x| f::flip(x, &[0, 1]), &[5, 2, 1, 3]),
    ("roll", |x| f::roll(x, 1, 0), &[2, 5, 3, 1]),
    ("unfold", |x| f::unfold(x, 0, 2, 1), &[3, 2, 1, 5]),
    ("stack", |x| f::stack(&[x, x], 2), &[3, 3, 1, 1, 2, 2, 5, 5]),
    ("chunk", |x| Ok(f::chunk(x, 2, 1)?.remove(1)), &[1, 5]),
    ("split", |x| Ok(f::split(x, &[1, 1], 0)?.remove(1)), &[2, 5]),
    ("constant pad", |x| f::pad(x, &[1, 0], f::PadMode::Constant(7.0)), &[7, 3, 1, 7, 2, 5]),
    ("reflect pad", |x| f::pad(x, &[1, 0], f::PadMode::Reflect), &[1, 3, 1, 5, 2, 5]),
];

#[rustfmt::skip]
const NEED_FLOATS: &[(&str, Function)] = &[
    ("abs", f::abs), ("sqr", f::sqr), ("sqrt", f::sqrt), ("recip", f::recip), ("exp", f::exp),
    ("log", f::log), ("sin", f::sin), ("cos", f::cos), ("erf", f::erf), ("rsqrt", f::rsqrt), ("log1p", f::log1p),
    ("expm1", f::expm1), ("mean_all", f::mean_all), ("norm", f::norm),
    ("powf", |x| f::powf(x, 2.0)),
    ("affine", |x| f::affine(x, 0.5, 1.0)),
    ("div", |x| f::div(x, x)),
    ("pow", |x| f::pow(x, x)),
    ("matmul", |x| f::matmul(x, x)),
    ("linear", |x| f::linear(x, x, None)),
    ("einsum", |x| f::einsum("ij,jk", &[x, x])),
    ("mean", |x| f::mean(x, 0)),
    ("var", |x| f::var(x, 0)),
    ("log_sum_exp", |x| f::log_sum_exp(x, 0)),
    ("vector_norm", |x| f::vector_norm(x, 1.0, 0)),
    ("normalize", |x| f::normalize(x, 0)),
    ("cosine_similarity", |x| f::cosine_similarity(x, x, 0)),
];

#[test]
fn exact_functions_keep_the_dtype() {
    for (name, function, expected) in KEEP_THE_DTYPE {
        for dtype in INTEGERS {
            let y = function(&matrix(dtype)).unwrap_or_else(|error| panic!("{name}, {dtype:?}: {error}"));
            assert_eq!(
                (y.dtype(), values(&y)),
                (dtype, expected.iter().map(|&value| value.into()).collect()),
                "{name}"
            );
        }
    }
}

#[test]
fn the_others_are_refused() {
    for (name, function) in NEED_FLOATS {
        for dtype in INTEGERS {
            let error = message(function(&matrix(dtype)));
            assert!(error.starts_with(name), "{name}, {dtype:?}: {error}");
        }
    }
}

#[test]
fn sums_are_i64() -> Result<()> {
    for dtype in INTEGERS {
        let x = vector(&[200.0; 200], CPU, dtype);
        assert_eq!(f::sum_all(&x)?.to_scalar::<i64>()?, 40_000);
        assert_eq!(f::sum_keepdim(&x, 0)?.to_vec1::<i64>()?, [40_000]);
        assert_eq!(f::cumsum(&x, 0)?.to_vec1::<i64>()?, Vec::from_iter((1..=200).map(|count| 200 * count)));
    }
    Ok(())
}

#[test]
fn no_float_rounds_an_i64() -> Result<()> {
    const BIG: i64 = 1 << 60;
    let x = Tensor::new(&[BIG + 1, BIG + 2, -BIG], CPU)?;
    assert_eq!(f::flip(&x, &[0])?.to_vec1::<i64>()?, [-BIG, BIG + 2, BIG + 1]);
    assert_eq!(f::index_select(&x, &Tensor::new(&[1u8], CPU)?, 0)?.to_vec1::<i64>()?, [BIG + 2]);
    let cancelling = Tensor::new(&[(1i64 << 53) - 1, 1 - (1 << 53), 2, -1], CPU)?;
    for result in [
        f::sum_all(&cancelling),
        f::add(&x, 1),
        f::max(&x, 0),
        f::sum(&x, 0),
        f::cumsum(&x, 0),
        f::topk(&x, 1, 0).map(|(y, _)| y),
    ] {
        assert_refused(result, &["whole numbers", "9007199254740991"]);
    }
    Ok(())
}

#[test]
fn a_result_that_the_dtype_lacks_is_refused() -> Result<()> {
    let x = Tensor::new(&[1u32, 2], CPU)?;
    assert_eq!(f::neg(&x.to_dtype(DType::I64)?)?.to_vec1::<i64>()?, [-1, -2]);
    assert_refused(f::neg(&x), &["neg", "u32", "-1"]);
    assert_refused(f::sub(&x, f::flip(&x, &[0])?), &["sub", "u32", "-1"]);
    assert_refused(f::mul(&x, 0.5), &["mul", "u32", "0.5"]);
    Ok(())
}

#[test]
fn any_value_but_zero_is_true_in_a_mask() -> Result<()> {
    // The last two have no bit in their lowest byte, or word.
    let mask = Tensor::new(&[0i64, 2, -1, 1 << 8, 1 << 32], CPU)?;
    for dtype in FLOATS {
        assert_eq!(values(&f::masked_fill(&vector(&[1.0], CPU, dtype), &mask, 7.0)?), [1.0, 7.0, 7.0, 7.0, 7.0]);
    }
    Ok(())
}
