//! A `Chain` runs this crate's functions, in code that was written for candle's methods.

use anyhow::Result;
use candle_core::{D, DType, IndexOp, Tensor, Var};
use candle_layers::autograd::{grad, no_grad};
use candle_layers::functional::{self as f, Chainable};
use candle_layers::{Linear, ReLU};

use crate::CPU;
use crate::common::*;

/// The same text on a tensor and on a chain.
macro_rules! both {
    ($x:ident, $expression:expr) => {
        [$expression, {
            let $x = $x.chain();
            $expression.into_tensor()
        }]
    };
}

#[test]
fn it_gives_the_values_of_candles_methods() -> Result<()> {
    let x = random((2, 3, 4), 0).to_dtype(DType::F64)?;
    let row = random(4, 1).to_dtype(DType::F64)?;
    let kernel = random((3, 2, 3, 3), 3).to_dtype(DType::F64)?;
    let plain = x.clone();
    let layer = Linear::new(random((5, 4), 2).to_dtype(DType::F64)?, None);
    for [theirs, ours] in [
        both!(x, x.sqr()?.mean_keepdim(D::Minus1)?.sqrt()?.recip()?),
        both!(x, x.broadcast_sub(&row)?.broadcast_div(&row)?.broadcast_maximum(&row)?.flatten_from(1)?.t()?),
        both!(x, ((((&x + 1.5)? * x.tanh()?)? - 2.0)? / 3.0)?.gelu()?.gelu_erf()?.silu()?.relu()?),
        both!(x, x.gt(0.5)?.where_cond(&x, &x.neg()?)?.le(&x)?.to_dtype(DType::F64)?),
        both!(x, x.apply(&layer)?.apply(&ReLU::default())?.chunk(5, 2)?[1].sum((0, 2))?),
        both!(x, x.flatten(0, 1)?.i((1..4, ..))?.mv(&row)?.broadcast_left(2)?.get(1)?.elu(0.5)?.floor()?),
        both!(
            x,
            x.get_on_dim(1, 2)?.pad_with_zeros(0, 1, 2)?.pad_with_same(1, 2, 0)?.get(1)?.narrow(0, 0, 4)?.dot(&row)?
        ),
        both!(
            x,
            x.unsqueeze(0)?.upsample_nearest2d(6, 8)?.conv2d(&kernel, 1, 1, 1, 1)?.avg_pool2d((3, 2))?.max_pool2d(2)?
        ),
        both!(x, x.conv1d(&kernel.get(0)?, 1, 2, 1, 1)?),
        both!(x, (3.0 / (2.0 * (0.5 + (1.0 - (&plain - &x.exp()?)?)?)?)?)?.matmul(&x.t()?)?.upsample_nearest1d(6)?),
        both!(x, x.unsqueeze(0)?.max_pool2d_with_stride(2, 1)?.avg_pool2d_with_stride(2, 1)?),
    ] {
        assert_eq!(ours.dims(), theirs.dims());
        check_close(&values(&ours), &values(&theirs), 1e-12, 1e-12)?;
    }
    Ok(())
}

#[test]
fn no_step_falls_back_on_candle() -> Result<()> {
    let ones = Tensor::ones(4096, DType::BF16, CPU)?;
    assert_eq!(values(&(ones.chain().sqr()? * 2)?.mean_all()?.into_tensor()), [2.0]);

    assert_eq!(values(&(1.0 - (-ones.chain())?)?.mean_all()?.into_tensor()), [2.0]);

    // A second derivative through one of candle's ops would be an error.
    let x = Var::new(&[3f32, -1.0], CPU)?;
    let cube = ((&x.chain() * &x)?.broadcast_mul(&x)? / 2.0)?;
    let [slope] = grad(&*x.chain().gt(0)?.where_cond(&cube, 0.0)?.sum_all()?, [&x])?;
    assert_eq!(values(&grad(&slope, [&x])?[0]), [9.0, 0.0]);
    assert!(!no_grad(|| x.chain()).track_op());
    Ok(())
}

#[test]
fn a_number_over_a_chain_is_rounded_once() -> Result<()> {
    // The reciprocal is too large for f16.
    let x = vector(&[2f64.powi(-17)], CPU, DType::F16);
    assert_eq!(values(&(0.25 / x.chain())?.into_tensor()), [32768.0]);
    assert_eq!(values(&(x.zeros_like()? / x.chain())?.into_tensor()), [0.0]);

    let x = Var::new(&[2f32, -4.0], CPU)?;
    assert_eq!(values(&grad(&(8.0 / x.chain())?.into_tensor(), [&x])?[0]), [-2.0, -0.5]);
    Ok(())
}

#[test]
fn integers_compare_with_any_number() -> Result<()> {
    for dtype in [DType::U8, DType::U32, DType::I32, DType::I64] {
        let x = vector(&[0.0, 1.0, 2.0], CPU, dtype).chain();
        assert_eq!(x.ne(-100)?.to_vec1::<u8>()?, [1, 1, 1]);
        assert_eq!(x.lt(1.5)?.to_vec1::<u8>()?, [1, 1, 0]);
        assert_eq!(x.ge(1)?.to_vec1::<u8>()?, [0, 1, 1]);
        assert_eq!(x.eq(x.get(2)?)?.to_vec1::<u8>()?, [0, 0, 1]);
    }
    Ok(())
}

#[test]
fn a_later_operand_may_be_any_pointer_to_a_tensor() -> Result<()> {
    let x = Var::new(&[1f32], CPU)?;
    let shared = std::sync::Arc::new(x.as_tensor().clone());
    let listed = [x.as_tensor()];
    for sum in [f::add(&x, &x)?, f::add(&x, &shared)?, f::add(&x, listed.first().unwrap())?, f::add(&x, 1)?] {
        assert_eq!(values(&sum), [2.0]);
    }
    Ok(())
}
