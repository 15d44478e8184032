//! candle sums in the tensor's own dtype, so in bf16 a sum of ones stops at 256.

use anyhow::Result;
use candle_core::{DType, Module, Tensor};
use candle_layers::functional::{self as f, PadMode};
use candle_layers::*;
use candle_nn::ops;

use super::{Function, value_and_gradient};
use crate::CPU;
use crate::common::*;

const COUNT: usize = 1024;

fn ones(shape: &[usize]) -> Tensor {
    Tensor::ones(shape, DType::BF16, CPU).unwrap()
}

fn zero() -> Tensor {
    ones(&[1]).zeros_like().unwrap()
}

fn ids() -> Tensor {
    Tensor::zeros(COUNT, DType::U32, CPU).unwrap()
}

/// A name, and then candle's op and its twin, each with the first value that it makes of 1,024 ones.
#[rustfmt::skip]
const FORWARD: &[(&str, Function, f64, Function, f64)] = &[
    ("sum", |x| x.sum(0), 256.0, |x| f::sum(x, 0), 1024.0),
    ("mean_all", |x| x.mean_all(), 0.25, f::mean_all, 1.0),
    ("var", |x| x.var(0), 0.25, |x| f::var(x, 0), 0.0),
    ("norm", |x| x.norm(), 16.0, f::norm, 32.0),
    ("dot", |x| x.dot(x), 256.0, |x| f::matmul(x, x), 1024.0),
    // 1 + ln 256 and 1 + ln 1,024.
    ("log_sum_exp", |x| x.log_sum_exp(0), 6.545, |x| f::log_sum_exp(x, 0), 7.931),
    ("index_add", |x| zero().index_add(&ids(), x, 0), 256.0, |x| f::index_add(&zero(), &ids(), x, 0), 1024.0),
    ("scatter_add", |x| zero().scatter_add(&ids(), x, 0), 256.0, |x| f::scatter_add(&zero(), &ids(), x, 0), 1024.0),
    ("softmax", |x| ops::softmax(x, 0), 1.0 / 256.0, |x| softmax(x, SoftmaxOptions::default().dim(0)), 1.0 / 1024.0),
    ("log_softmax",
        |x| ops::log_softmax(x, 0), -5.545,
        |x| log_softmax(x, LogSoftmaxOptions::default().dim(0)), -6.931),
    ("mse", |x| candle_nn::loss::mse(x, &x.zeros_like()?), 0.25, |x| loss::mse_loss(x, &x.zeros_like()?), 1.0),
];

/// A name, candle's op and its twin. Each uses its one element 1,024 times.
#[rustfmt::skip]
const BACKWARD: &[(&str, Function, Function)] = &[
    ("expand", |x| x.expand(COUNT), |x| f::expand(x, COUNT)),
    ("broadcast_mul", |x| x.broadcast_mul(&ones(&[COUNT])), |x| f::mul(x, ones(&[COUNT]))),
    ("broadcast_matmul",
        |x| x.unsqueeze(0)?.broadcast_matmul(&ones(&[COUNT, 1, 1])),
        |x| f::matmul(&x.unsqueeze(0)?, &ones(&[COUNT, 1, 1]))),
    ("repeat", |x| x.repeat(COUNT), |x| f::repeat(x, COUNT)),
    ("pad_with_same",
        |x| x.pad_with_same(0, COUNT - 1, 0),
        |x| f::pad(x, &[COUNT as isize - 1, 0], PadMode::Replicate)),
    ("gather", |x| x.gather(&ids(), 0), |x| f::gather(x, &ids(), 0)),
    ("index_select", |x| x.index_select(&ids(), 0), |x| f::index_select(x, &ids(), 0)),
    ("Embedding",
        |x| candle_nn::Embedding::new(x.unsqueeze(0)?, 1).forward(&ids()),
        |x| Embedding::from(candle_nn::Embedding::new(x.unsqueeze(0)?, 1)).forward(&ids())),
];

#[test]
fn a_sum_stops_growing() -> Result<()> {
    for &(name, theirs, wrong, twin, right) in FORWARD {
        for (function, expected) in [(theirs, wrong), (twin, right)] {
            let actual = values(&function(&ones(&[COUNT]))?)[0];
            assert!((actual - expected).abs() <= epsilon(DType::BF16) * expected.abs(), "{name} gives {actual}");
        }
    }
    Ok(())
}

#[test]
fn so_does_a_gradient() -> Result<()> {
    for &(name, theirs, twin) in BACKWARD {
        assert_eq!(value_and_gradient(theirs, &ones(&[1]))?[1], [256.0], "{name}");
        assert_eq!(value_and_gradient(twin, &ones(&[1]))?[1], [1024.0], "{name}");
    }
    Ok(())
}

#[test]
fn other_dtypes_have_their_limits_too() -> Result<()> {
    let ones = Tensor::ones((), DType::F32, CPU)?.broadcast_as((20_000_000, 2))?;
    assert_eq!(values(&ones.sum(0)?), [16_777_216.0; 2]);
    assert_eq!(values(&f::sum(&ones, 0)?), [20_000_000.0; 2]);
    let bytes = Tensor::new(&[200u8, 200], CPU)?;
    assert_eq!(values(&f::sum_all(&bytes)?), [400.0]);
    // With overflow checks on, candle panics instead.
    if !cfg!(debug_assertions) {
        assert_eq!(values(&bytes.sum_all()?), [144.0]);
    }
    Ok(())
}
