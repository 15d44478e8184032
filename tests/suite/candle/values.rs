//! What candle makes of kinks, infinities, NaN and the narrow range of half types.

use anyhow::{Context, Result};
use candle_core::DType::{self, BF16, F16, F32};
use candle_core::Tensor;
use candle_layers::functional as f;
use candle_layers::*;
use candle_nn::ops;

use super::{Function, value_and_gradient};
use crate::CPU;
use crate::common::*;

const INF: f64 = f64::INFINITY;
const NAN: f64 = f64::NAN;

/// A name, a dtype and an input, and then candle's op and its twin, each with what it gives.
type Row = (&'static str, DType, &'static [f64], Function, &'static [f64], Function, &'static [f64]);

fn full(value: f64, like: &Tensor) -> Tensor {
    vector(&vec![value; like.elem_count()], CPU, like.dtype())
}

#[rustfmt::skip]
const VALUES: &[Row] = &[
    ("mean", F16, &[40_000.0; 2], |x| x.mean(0), &[INF], |x| f::mean(x, 0), &[40_000.0]),
    ("norm", F16, &[384.0, 512.0], |x| x.norm(), &[INF], f::norm, &[640.0]),
    ("affine", BF16, &[3.0], |x| x.affine(1.003, -3.0), &[0.0], |x| f::affine(x, 1.003, -3.0), &[0.009]),
    ("pow", F32, &[-2.0], |x| x.pow(&full(2.0, x)), &[NAN], |x| f::pow(x, full(2.0, x)), &[4.0]),
    ("cumsum", F32, &[1.0, -INF], |x| x.cumsum(0), &[NAN, -INF], |x| f::cumsum(x, 0), &[1.0, -INF]),
    ("log_sum_exp", F32, &[-INF; 2], |x| x.log_sum_exp(0), &[NAN], |x| f::log_sum_exp(x, 0), &[-INF]),
    ("max", F32, &[1.0, NAN], |x| x.max(0), &[1.0], |x| f::max(x, 0), &[NAN]),
    ("min", F32, &[1.0, NAN], |x| x.min(0), &[1.0], |x| f::min(x, 0), &[NAN]),
    ("maximum", F32, &[NAN], |x| full(1.0, x).maximum(x), &[1.0], |x| f::maximum(&full(1.0, x), x), &[NAN]),
    ("minimum", F32, &[NAN], |x| full(1.0, x).minimum(x), &[1.0], |x| f::minimum(&full(1.0, x), x), &[NAN]),
    ("sort_last_dim", F32, &[3.0, NAN, 1.0, 2.0],
        |x| Ok(x.sort_last_dim(true)?.0), &[3.0, NAN, 1.0, 2.0],
        |x| Ok(f::sort_last_dim(x, true)?.0), &[1.0, 2.0, 3.0, NAN]),
    ("binary_cross_entropy_with_logit", F32, &[100.0],
        |x| candle_nn::loss::binary_cross_entropy_with_logit(x, &full(0.0, x)), &[INF],
        |x| loss::binary_cross_entropy_with_logits(x, &full(0.0, x)), &[100.0]),
];

#[rustfmt::skip]
const GRADIENTS: &[Row] = &[
    ("div", F16, &[400.0], |x| full(300.0, x).div(x), &[0.0], |x| f::div(&full(300.0, x), x), &[-0.001875]),
    ("recip", F16, &[512.0], |x| x.recip(), &[0.0], f::recip, &[-1.0 / 262_144.0]),
    ("clamp", F32, &[0.0, 1.0], |x| x.clamp(0.0, 1.0), &[0.5; 2], |x| f::clamp(x, 0.0, 1.0), &[0.0; 2]),
    ("abs", F32, &[0.0], |x| x.abs(), &[1.0], f::abs, &[0.0]),
    ("relu", F32, &[0.0], |x| x.relu(), &[1.0], |x| relu(x, Default::default()), &[0.0]),
    ("leaky_relu", F32, &[0.0], |x| ops::leaky_relu(x, 0.01), &[0.505], |x| leaky_relu(x, Default::default()), &[0.01]),
    ("norm", F32, &[0.0], |x| x.norm(), &[NAN], f::norm, &[0.0]),
    ("pow", F32, &[0.0], |x| x.pow(&full(2.0, x)), &[NAN], |x| f::pow(x, full(2.0, x)), &[0.0]),
    ("powf", F32, &[0.0], |x| x.powf(0.0), &[NAN], |x| f::powf(x, 0.0), &[0.0]),
    ("gelu", F16, &[50.0], |x| x.gelu(), &[NAN], |x| gelu(x, Default::default()), &[1.0]),
    ("mish", F32, &[100.0], ops::mish, &[NAN], |x| mish(x, Default::default()), &[1.0]),
    ("selu", F32, &[100.0], |x| ops::selu(x, 1.673, 1.050701), &[NAN], |x| selu(x, Default::default()), &[1.050701]),
];

fn check(rows: &[Row], measure: impl Fn(Function, &Tensor) -> candle_core::Result<Vec<f64>>) -> Result<()> {
    for &(name, dtype, input, theirs, wrong, twin, right) in rows {
        let x = vector(input, CPU, dtype);
        check_close(&measure(theirs, &x)?, wrong, 2.0 * epsilon(dtype), 0.0)
            .with_context(|| format!("candle's {name}"))?;
        check_close(&measure(twin, &x)?, right, 2.0 * epsilon(dtype), 0.0).with_context(|| format!("our {name}"))?;
    }
    Ok(())
}

#[test]
fn wrong_values() -> Result<()> {
    check(VALUES, |function, x| Ok(values(&function(x)?)))
}

#[test]
fn wrong_gradients() -> Result<()> {
    check(GRADIENTS, |function, x| value_and_gradient(function, x).map(|[_, gradient]| gradient))
}

#[test]
fn chunk_has_the_sizes_of_tensor_split() -> Result<()> {
    let sizes = |parts: Vec<Tensor>| Vec::from_iter(parts.iter().map(Tensor::elem_count));
    assert_eq!(sizes(random(6, 0).chunk(4, 0)?), [2, 2, 1, 1]);
    assert_eq!(sizes(f::chunk(&random(6, 0), 4, 0)?), [2, 2, 2]);
    Ok(())
}

#[test]
fn views_are_refused() -> Result<()> {
    fn ids(shape: &[usize]) -> Tensor {
        Tensor::zeros(shape, DType::U32, CPU).unwrap()
    }
    #[rustfmt::skip]
    let pairs: [(Function, Function); 5] = [
        (|x| x.gather(&ids(&[2, 2]), 0), |x| f::gather(x, &ids(&[2, 2]), 0)),
        (|x| x.index_select(&ids(&[2]), 0), |x| f::index_select(x, &ids(&[2]), 0)),
        (|x| x.scatter_add(&ids(&[2, 2]), x, 0), |x| f::scatter_add(x, &ids(&[2, 2]), x, 0)),
        (|x| x.flip(&[0]), |x| f::flip(x, &[0])),
        (|x| Ok(x.sort_last_dim(true)?.0), |x| Ok(f::sort_last_dim(x, true)?.0)),
    ];
    let view = vector(&[4.0, 1.0, 2.0, 3.0], CPU, F32).reshape((2, 2))?.t()?;
    for (theirs, twin) in pairs {
        assert_refused(theirs(&view), &["only supports contiguous tensors"]);
        assert_eq!(values(&twin(&view)?), values(&theirs(&view.contiguous()?)?));
    }
    Ok(())
}

#[test]
fn an_unpadded_conv_transpose1d_mixes_up_the_samples() -> Result<()> {
    let x = Tensor::arange(1f32, 9., CPU)?.reshape((2, 2, 2))?;
    let weight = Tensor::new(&[[[1f32]], [[2.]]], CPU)?;
    let right = [7.0, 10.0, 19.0, 22.0];
    assert_eq!(values(&f::conv_transpose1d(&x, &weight, None, Default::default())?), right);
    assert_ne!(values(&x.conv_transpose1d(&weight, 0, 0, 1, 1, 1)?), right);
    Ok(())
}
