//! `scaled_dot_product_attention` at its edges.

use anyhow::Result;
use candle_core::{DType, Tensor};
use candle_layers::functional::{reshape, transpose};
use candle_layers::*;

use super::{random_variable, variable};
use crate::CPU;
use crate::common::*;

fn plain() -> AttentionOptions {
    AttentionOptions::default()
}

/// The output and the three gradients, for heads of size 1 and an upstream gradient of 1, 2 and so on.
fn of_columns(
    inputs: [&[f64]; 3],
    mask: Option<&Tensor>,
    options: AttentionOptions,
    dtype: DType,
) -> Result<Vec<Vec<f64>>> {
    let inputs = inputs.map(|values| variable(values, (values.len(), 1), dtype));
    let upstream = Tensor::arange(1f32, 1.0 + inputs[0].elem_count() as f32, CPU)?.to_dtype(dtype)?.unsqueeze(1)?;
    let attend = |x: &[Tensor]| scaled_dot_product_attention(&x[0], &x[1], &x[2], mask, options);
    Ok(through_autograd(attend, &inputs, &upstream)?.iter().map(values).collect())
}

#[test]
fn a_query_that_sees_no_key_gives_zeros() -> Result<()> {
    let added = Tensor::new(&[[f32::NEG_INFINITY; 2], [0.0; 2]], CPU)?;
    for (mask, dtype) in [added.clone(), added.eq(0.0)?].iter().flat_map(|mask| FLOATS.map(|dtype| (mask, dtype))) {
        let results = of_columns([&[1.0, 2.0], &[0.5, -1.0], &[3.0, 5.0]], Some(mask), plain(), dtype)?;
        let bound = epsilon(dtype).max(1e-5);
        check_close(&results[0], &[0.0, 3.0948517], bound, 0.0)?;
        check_close(&results[1], &[0.0, -0.27106], bound, 0.0)?;
        check_close(&results[3], &[1.9051483, 0.0948517], bound, 0.0)?;
    }
    Ok(())
}

#[test]
fn causal_counts_from_either_corner() -> Result<()> {
    for (alignment, expected) in
        [(CausalAlignment::TopLeft, [3.0, 3.0948517]), (CausalAlignment::BottomRight, [3.364851, 5.9120225])]
    {
        let options = plain().is_causal(true).alignment(alignment);
        let results = of_columns([&[1.0, 2.0], &[0.5, -1.0, 1.0], &[3.0, 5.0, 7.0]], None, options, DType::F32)?;
        check_close(&results[0], &expected, 1e-6, 0.0)?;
    }
    Ok(())
}

#[test]
fn extreme_scores_give_the_limit_and_nan_stays_in_its_row() -> Result<()> {
    let first_only = Tensor::new(&[1u8, 0], CPU)?;
    for dtype in [DType::F32, DType::F64, DType::BF16] {
        // The lowest float swallows the scores, so the weights are equal, going back too.
        let lowest = Tensor::full(f32::MIN, (1, 2), CPU)?;
        let results = of_columns([&[1.0], &[0.5, -1.0], &[3.0, 5.0]], Some(&lowest), plain(), dtype)?;
        assert_eq!([&results[0], &results[3]], [&[4.0][..], &[0.5, 0.5]], "{dtype:?}");

        let results = of_columns([&[1e30], &[1e30, -1e30, 1.0], &[3.0, 5.0, 7.0]], None, plain(), dtype)?;
        assert_eq!(results, [&[3.0][..], &[0.0], &[0.0; 3], &[1.0, 0.0, 0.0]], "{dtype:?}");

        // The hidden value's gradient overflows.
        let results = of_columns([&[0.0, 0.0], &[1.0, 2.0], &[3.0, 3e38]], Some(&first_only), plain(), dtype)?;
        assert_eq!(results, [[3.0; 2], [0.0; 2], [0.0; 2], [3.0, 0.0]], "{dtype:?}");

        let results = of_columns([&[f64::NAN, 0.0], &[1.0, 2.0], &[3.0, 5.0]], None, plain(), dtype)?;
        check_close(&results[0], &[f64::NAN, 4.0], 0.0, 0.0)?;
        let results = of_columns([&[1.0, 1.0], &[1.0, f64::NAN], &[3.0, 5.0]], None, plain().is_causal(true), dtype)?;
        check_close(&results[0], &[3.0, f64::NAN], 0.0, 0.0)?;
    }
    Ok(())
}

/// The gradient of the second score is `w₀·w₁·(v₁ − v₀)`. A rounded output would lose all of it.
#[test]
fn a_half_type_keeps_the_gradient_of_a_row_that_one_key_dominates() -> Result<()> {
    let small = table::logistic(-6.0);
    for dtype in [DType::F16, DType::BF16] {
        let results = of_columns([&[1.0], &[6.0, 0.0], &[3.0, 5.0]], None, plain(), dtype)?;
        let slope = 2.0 * small * (1.0 - small);
        check_close(&results[2], &[-slope, slope], epsilon(dtype), 0.0)?;
    }
    Ok(())
}

#[test]
fn empty_tensors_work() -> Result<()> {
    for [batch, queries, keys, size, value_size] in
        (0..5).map(|empty| [0, 1, 2, 3, 4].map(|dim| if dim == empty { 0 } else { 2 }))
    {
        let ones = |length, size| Tensor::ones((batch, 3, length, size), DType::F32, CPU);
        let inputs = [ones(queries, size)?, ones(keys, size)?, ones(keys, value_size)?];
        let attend = |x: &[Tensor]| scaled_dot_product_attention(&x[0], &x[1], &x[2], None, plain());
        let results = through_autograd(attend, &inputs, &Tensor::new(1f32, CPU)?)?;
        assert_eq!(values(&results[0]), vec![if keys == 0 { 0.0 } else { 1.0 }; batch * 3 * queries * value_size]);
        assert_eq!(values(&results[1]), vec![0.0; inputs[0].elem_count()]);
        assert_eq!(values(&results[3]), vec![if queries == 0 { 0.0 } else { 1.0 }; inputs[2].elem_count()]);
    }
    Ok(())
}

#[test]
fn heads_that_were_split_by_a_view_are_joined_by_one() -> Result<()> {
    let x = tanh(&random_variable((2, 5, 12), 0), TanhOptions::default())?;
    let heads = transpose(&reshape(&x, (2, 5, 3, 4))?, 1, 2)?;
    let turned = RotaryEmbedding::new(RotaryEmbeddingOptions::new(4))?.forward_at(&heads, 0)?;
    let mixed = scaled_dot_product_attention(&turned, &turned, &heads, None, plain())?;
    assert!(transpose(&mixed, 1, 2)?.is_contiguous());

    let dense = |x: &Tensor| x.contiguous();
    let expected = scaled_dot_product_attention(&dense(&turned)?, &dense(&turned)?, &dense(&heads)?, None, plain())?;
    assert!(expected.is_contiguous());
    assert_eq!(values(&mixed), values(&expected));
    Ok(())
}

#[test]
fn an_input_that_is_tracked_alone_gets_the_same_gradient() -> Result<()> {
    let inputs = [0, 1, 2].map(|seed| random_variable((2, 70, 8), seed));
    let gradient = |x: [Tensor; 3], index: usize| -> Result<Vec<f64>> {
        let y = scaled_dot_product_attention(&x[0], &x[1], &x[2], None, plain().is_causal(true))?;
        Ok(values(autograd::backward(&y)?.get(&inputs[index]).unwrap()))
    };
    for index in 0..3 {
        let alone = [0, 1, 2].map(|other| if other == index { inputs[other].clone() } else { inputs[other].detach() });
        assert_eq!(gradient(alone, index)?, gradient(inputs.clone(), index)?);
    }
    Ok(())
}

#[test]
fn dropout_with_no_seed_differs_at_each_call_but_not_when_recomputed() -> Result<()> {
    let x = random_variable((20, 4), 0);
    let attend = |[x]: [&Tensor; 1]| scaled_dot_product_attention(x, x, x, None, plain().dropout_p(0.5));
    assert_ne!(values(&attend([&x])?), values(&attend([&x])?));
    // Other values in the second run would be an error.
    autograd::backward(&autograd::recompute([&x], attend)?)?;
    assert_eq!(values(&scaled_dot_product_attention(&x, &x, &x, None, plain().dropout_p(1.0))?), [0.0; 80]);
    Ok(())
}

#[test]
fn what_does_not_fit_is_named() -> Result<()> {
    let attend = |shapes: [&[usize]; 3], mask: Option<Tensor>, options| {
        let [query, key, value] = shapes.map(|shape| Tensor::new(0f32, CPU)?.broadcast_as(shape));
        scaled_dot_product_attention(&query?, &key?, &value?, mask.as_ref(), options)
    };
    let fitting: [&[usize]; 3] = [&[4, 3, 2], &[4, 5, 2], &[4, 5, 6]];
    let grouped: [&[usize]; 3] = [&[4, 3, 2], &[2, 5, 2], &[2, 5, 2]];
    assert_refused(attend([&[2], &[5, 2], &[5, 2]], None, plain()), &["query", "[2]"]);
    assert_refused(attend([&[3, 2], &[5, 4], &[5, 2]], None, plain()), &["[3, 2]", "[5, 4]", "last size"]);
    assert_refused(attend([&[3, 2], &[5, 2], &[4, 2]], None, plain()), &["same length"]);
    assert_refused(attend(grouped, None, plain()), &["don't broadcast", "enable_gqa"]);
    assert_refused(attend([&[3, 3, 2], grouped[1], grouped[2]], None, plain().enable_gqa(true)), &["must divide"]);
    assert_refused(attend([&[3, 3, 2], &[0, 5, 2], &[0, 5, 2]], None, plain().enable_gqa(true)), &["must divide"]);
    assert_refused(attend([&[3, 2], &[1 << 25, 2], &[1 << 25, 2]], None, plain()), &["limit of 16777216"]);
    assert_refused(attend([&[1 << 40, 3, 2], &[5, 2], &[5, 2]], None, plain()), &["not enough memory"]);
    assert_refused(attend([&[1 << 40, 3, 2], &[0, 2], &[0, 2]], None, plain()), &["not enough memory"]);
    assert_refused(attend(fitting, Some(random((5, 3), 0)), plain()), &["[5, 3]", "[4, 3, 5]"]);
    assert_refused(attend(fitting, Some(random((2, 4, 3, 5), 0)), plain()), &["doesn't broadcast"]);
    assert_refused(attend(fitting, Some(Tensor::ones(5, DType::I64, CPU)?), plain()), &["u8 or a float", "i64"]);
    assert_refused(attend(fitting, None, plain().dropout_p(1.5)), &["dropout_p", "1.5"]);
    assert_refused(attend(fitting, None, plain().scale(f64::NAN)), &["scale", "NaN"]);
    assert_refused(attend(fitting, None, plain().sliding_window(0)), &["sliding_window"]);
    assert_refused(serde_json::from_str::<AttentionOptions>(r#"{"causal": true}"#), &["causal", "unknown field"]);
    let x = random((3, 2), 0);
    assert_refused(scaled_dot_product_attention(&x, &x, &x.to_dtype(DType::F16)?, None, plain()), &["value", "f16"]);
    Ok(())
}
