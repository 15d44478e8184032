//! Exact answers where sums are long, squares overflow or formulas cancel. candle's own methods miss most of them.

use anyhow::Result;
use candle_core::{DType, Device, Tensor};
use candle_layers::functional as f;

use super::value_and_gradient;
use crate::CPU;
use crate::common::*;

const INF: f64 = f64::INFINITY;

type Function<'a> = &'a dyn Fn(&Tensor) -> candle_core::Result<Tensor>;

/// 1, 2, 3 and so on.
fn counting(shape: &[usize], device: &Device, dtype: DType) -> Result<Tensor> {
    let count = shape.iter().product::<usize>() as f64;
    Ok(place(&Tensor::arange(1.0, count + 1.0, CPU)?.reshape(shape)?, device, dtype))
}

#[test]
fn half_types_are_summed_in_f32() -> Result<()> {
    for (device, dtype) in targets() {
        let ones = |shape: &[usize]| Tensor::ones(shape, dtype, &device);
        assert_eq!(value_and_gradient(f::mean_all, &ones(&[4096])?, 4096.0)?, [vec![1.0], vec![1.0; 4096]]);
        assert_eq!(values(&f::mean(&ones(&[512, 2])?, 0)?), [1.0; 2]);
        // The sum is past f16's range.
        assert_eq!(values(&f::mean_all(&ones(&[100_000])?)?), [1.0]);
        assert_eq!(values(&f::cumsum(&ones(&[4096])?, 0)?)[4095], 4096.0);

        let ids = Tensor::zeros(4096, DType::U32, &device)?;
        for add_into in [f::index_add, f::scatter_add] {
            assert_eq!(values(&add_into(&ones(&[1])?.zeros_like()?, &ids, &ones(&[4096])?, 0)?), [4096.0]);
        }
        let copies: [Function; 6] = [
            &|x| f::expand(x, 4096),
            &|x| f::repeat(x, 4096),
            &|x| f::gather(x, &ids, 0),
            &|x| f::index_select(x, &ids, 0),
            &|x| f::pad(x, &[4095, 0], f::PadMode::Replicate),
            &|x| f::div(x, &ones(&[4096])?),
        ];
        for (index, copy) in copies.iter().enumerate() {
            assert_eq!(value_and_gradient(copy, &ones(&[1])?, 1.0)?[1], [4096.0], "row {index}, {dtype:?}");
        }
    }
    Ok(())
}

#[test]
fn twenty_million_ones_add_up() -> Result<()> {
    // Added one by one, they would stop at 2²⁴.
    const COUNT: usize = 20_000_000;
    for device in devices() {
        assert_eq!(values(&f::mean(&Tensor::ones((COUNT, 2), DType::F32, &device)?, 0)?), [1.0; 2]);
        let ones = Tensor::ones(COUNT, DType::F32, &device)?;
        assert_eq!(values(&f::sum_all(&ones)?), [COUNT as f64]);
        assert_eq!(values(&f::cumsum(&ones, 0)?.get(COUNT - 1)?), [COUNT as f64]);
        let (place, ids) = (Tensor::zeros(1, DType::F32, &device)?, Tensor::zeros(COUNT, DType::U32, &device)?);
        assert_eq!(values(&f::index_add(&place, &ids, &ones, 0)?), [COUNT as f64]);
    }
    Ok(())
}

#[test]
fn unfold_sends_each_gradient_to_its_element() -> Result<()> {
    for (device, dtype) in targets() {
        let (x, upstream) = (counting(&[4, 2], &device, dtype)?, counting(&[2, 2, 2], &device, dtype)?);
        let order = [1.0, 3.0, 2.0, 4.0, 5.0, 7.0, 6.0, 8.0];
        assert_eq!(value_and_gradient(|x| f::unfold(x, 0, 2, 2), &x, &upstream)?, [order; 2]);
    }
    Ok(())
}

#[test]
fn squares_may_pass_the_range_of_f16() -> Result<()> {
    for (device, dtype) in targets() {
        let of = |values: &[f64]| vector(values, &device, dtype);
        let check = |[value, gradient]: [Vec<f64>; 2], expected: &[f64]| {
            check_close(&[value, gradient].concat(), expected, 2.0 * epsilon(dtype), 0.0)
        };
        check(value_and_gradient(|divisor| f::div(&of(&[300.0]), divisor), &of(&[400.0]), 1.0)?, &[0.75, -0.001875])?;
        check(value_and_gradient(f::recip, &of(&[512.0]), 1024.0)?, &[1.0 / 512.0, -1.0 / 256.0])?;
        check(value_and_gradient(f::norm, &of(&[384.0, 512.0]), 1.0)?, &[640.0, 0.6, 0.8])?;
    }
    Ok(())
}

#[test]
fn kinks_have_pytorchs_gradients() -> Result<()> {
    for (device, dtype) in targets() {
        let of = |values: &[f64]| vector(values, &device, dtype);
        let clamped = value_and_gradient(|x| f::clamp(x, 0.0, 1.0), &of(&[0.0, 0.5, 1.0]), of(&[1.0, 2.0, 3.0]))?;
        assert_eq!(clamped, [[0.0, 0.5, 1.0], [0.0, 2.0, 0.0]]);
        assert_eq!(value_and_gradient(f::abs, &of(&[0.0]), 1.0)?, [[0.0]; 2]);
        assert_eq!(value_and_gradient(f::norm, &of(&[0.0; 2]), 1.0)?, [vec![0.0], vec![0.0; 2]]);
        assert_eq!(value_and_gradient(f::max_all, &of(&[2.0, 1.0, 2.0]), 1.0)?, [vec![2.0], vec![0.5, 0.0, 0.5]]);
    }
    Ok(())
}

#[test]
fn a_base_may_be_negative_or_zero() -> Result<()> {
    for (device, dtype) in targets() {
        let of = |values: &[f64]| vector(values, &device, dtype);
        let powers = value_and_gradient(|x| f::pow(x, of(&[3.0, 2.0, 0.0])), &of(&[-2.0, 0.0, 0.0]), 1.0)?;
        check_close(&powers.concat(), &[-8.0, 0.0, 1.0, 12.0, 0.0, 0.0], 4.0 * epsilon(dtype), 0.0)?;
        assert_eq!(value_and_gradient(|exponent| f::pow(&of(&[0.0]), exponent), &of(&[2.0]), 1.0)?, [[0.0]; 2]);
        assert_eq!(value_and_gradient(|x| f::powf(x, 0.0), &of(&[0.0]), 1.0)?, [[1.0], [0.0]]);
    }
    Ok(())
}

#[test]
fn minus_infinity_stays_where_it_belongs() -> Result<()> {
    for (device, dtype) in targets() {
        let of = |values: &[f64]| vector(values, &device, dtype);
        assert_eq!(values(&f::cumsum(&of(&[1.0, 2.0, -INF, 3.0]), 0)?), [1.0, 3.0, -INF, -INF]);
        assert_eq!(values(&f::log_sum_exp(&of(&[-INF; 3]), 0)?), [-INF]);
        let mask = Tensor::new(&[1u8, 0], &device)?;
        let masked = |x: &Tensor| f::log_sum_exp(&f::masked_fill(x, &mask, -INF)?, 0);
        assert_eq!(value_and_gradient(masked, &of(&[1.0, 2.0]), 1.0)?, [vec![2.0], vec![0.0, 1.0]]);
    }
    Ok(())
}

#[test]
fn a_long_cumsum_needs_no_square_matrix() -> Result<()> {
    // One would take 40 GB.
    const COUNT: usize = 100_000;
    for device in devices() {
        let [sums, gradient] =
            value_and_gradient(|x| f::cumsum(x, 0), &vector(&[1.0; COUNT], &device, DType::F32), 1.0)?;
        assert!(sums.into_iter().eq((1..=COUNT).map(|count| count as f64)));
        assert!(gradient.into_iter().eq((1..=COUNT).rev().map(|count| count as f64)));
    }
    Ok(())
}

#[test]
fn a_view_takes_fewer_ids_than_it_has_elements() -> Result<()> {
    for (device, dtype) in targets() {
        let (x, ids) = (counting(&[2, 3], &device, dtype)?, Tensor::new(&[[1u32], [0]], &device)?);
        let gathered = value_and_gradient(|x| f::gather(&x.t()?, &ids, 1), &x, 1.0)?;
        assert_eq!(gathered, [vec![4.0, 2.0], vec![0.0, 1.0, 0.0, 1.0, 0.0, 0.0]]);
        let source = counting(&[2, 1], &device, dtype)?;
        let added = value_and_gradient(|x| f::scatter_add(&x.t()?, &ids, &source, 1), &x, 1.0)?;
        assert_eq!(added, [[1.0, 5.0, 4.0, 5.0, 3.0, 6.0], [1.0; 6]]);
    }
    Ok(())
}

#[test]
fn scatter_keeps_the_last_of_equal_ids() -> Result<()> {
    for (device, dtype) in targets() {
        let (x, ids) = (vector(&[9.0; 3], &device, dtype), Tensor::new(&[2u32, 0, 2], &device)?);
        let scattered =
            value_and_gradient(|source| f::scatter(&x, &ids, source, 0), &counting(&[3], &device, dtype)?, 1.0)?;
        assert_eq!(scattered, [[2.0, 9.0, 3.0], [0.0, 1.0, 1.0]]);
    }
    Ok(())
}

#[test]
fn small_differences_survive() -> Result<()> {
    for device in devices() {
        let of = |values: &[f64]| vector(values, &device, DType::F32);
        let tiny = 2f64.powi(-40);
        for function in [f::log1p, f::expm1] {
            check_close(&values(&function(&of(&[tiny, -tiny]))?), &[tiny, -tiny], epsilon(DType::F32), 0.0)?;
        }
        // The mean of the squares, less the square of the mean, would have no digit left.
        check_close(&values(&f::var(&of(&[1e6 - 1.0, 1e6, 1e6 + 1.0]), 0)?), &[1.0], epsilon(DType::F32), 0.0)?;
    }
    Ok(())
}

#[test]
fn a_cast_rounds_to_the_nearest_even_value_both_ways() -> Result<()> {
    for device in devices() {
        let step = epsilon(DType::F16);
        let x = vector(&[1.0 + 0.5 * step, 1.0 + 1.5 * step, 1e5], &device, DType::F32);
        let rounded = [1.0, 1.0 + 2.0 * step, INF];
        assert_eq!(f::to_dtype(&x, DType::F16)?.dtype(), DType::F16);
        let there_and_back = |x: &Tensor| f::to_dtype(&f::to_dtype(x, DType::F16)?, DType::F32);
        assert_eq!(value_and_gradient(there_and_back, &x, &x)?, [rounded; 2]);
    }
    Ok(())
}

#[test]
fn a_broadcast_factor_sums_its_gradient_before_it_rounds() -> Result<()> {
    let x = vector(&[6e4, 6e4, -6e4, -6e4], CPU, DType::F16).reshape((2, 1, 2))?;
    let [_, gradient] = value_and_gradient(|w| f::matmul(w, &x), &Tensor::zeros((1, 1), DType::F16, CPU)?, 1.0)?;
    assert_eq!(gradient, [0.0]);
    Ok(())
}
