//! Attention at seeded sizes, across many tiles, against the textbook's formulas in f64.

use anyhow::{Context, Result};
use candle_core::{DType, Tensor};
use candle_layers::{AttentionOptions, CausalAlignment, Generator, scaled_dot_product_attention};

use crate::CPU;
use crate::common::*;

type Matrix = Vec<Vec<f64>>;

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn add_scaled(sum: &mut [f64], factor: f64, term: &[f64]) {
    sum.iter_mut().zip(term).for_each(|(sum, term)| *sum += factor * term);
}

/// The output and the three gradients. `sees` takes a query and a key, and `kept` has dropout's factors for each head.
fn textbook(inputs: &[Tensor; 4], sees: impl Fn(usize, usize) -> bool, kept: &[Matrix]) -> Result<Vec<Vec<f64>>> {
    let [query, key, value, grad] = inputs.each_ref().map(|x| x.to_dtype(DType::F64)?.to_vec3::<f64>());
    let (query, key, value, grad) = (query?, key?, value?, grad?);
    let zeros_like = |x: &[Matrix]| vec![vec![vec![0.0; x[0][0].len()]; x[0].len()]; x.len()];
    let [mut output, mut by_query, mut by_key, mut by_value] = [&grad, &query, &key, &value].map(|x| zeros_like(x));
    let scale = 1.0 / (query[0][0].len() as f64).sqrt();
    for (head, i) in (0..query.len()).flat_map(|head| (0..query[0].len()).map(move |i| (head, i))) {
        let shared = head / (query.len() / key.len());
        let seen = Vec::from_iter((0..key[0].len()).filter(|&j| sees(i, j)));
        let powers = Vec::from_iter(seen.iter().map(|&j| (scale * dot(&query[head][i], &key[shared][j])).exp()));
        let total: f64 = powers.iter().sum();
        let slopes = Vec::from_iter(seen.iter().map(|&j| kept[head][i][j] * dot(&grad[head][i], &value[shared][j])));
        let mean_slope = dot(&powers, &slopes) / total;
        for ((&j, power), slope) in seen.iter().zip(powers).zip(slopes) {
            let weight = power / total;
            add_scaled(&mut output[head][i], weight * kept[head][i][j], &value[shared][j]);
            add_scaled(&mut by_value[shared][j], weight * kept[head][i][j], &grad[head][i]);
            add_scaled(&mut by_query[head][i], scale * weight * (slope - mean_slope), &key[shared][j]);
            add_scaled(&mut by_key[shared][j], scale * weight * (slope - mean_slope), &query[head][i]);
        }
    }
    Ok([output, by_query, by_key, by_value].map(|x| x.concat().concat()).into())
}

/// With equal scores and the identity for values, the output shows which weights stay.
fn dropout_factors(heads: usize, queries: usize, keys: usize, options: AttentionOptions) -> Result<Vec<Matrix>> {
    let zeros = |heads, length| Tensor::zeros((heads, length, 1), DType::F64, CPU);
    let identity = Tensor::eye(keys, DType::F64, CPU)?.unsqueeze(0)?;
    let weights = scaled_dot_product_attention(&zeros(heads, queries)?, &zeros(1, keys)?, &identity, None, options)?;
    Ok((weights.gt(0.0)?.to_dtype(DType::F64)? / (1.0 - options.dropout_p))?.to_vec3()?)
}

#[test]
fn every_option_at_lengths_of_several_tiles() -> Result<()> {
    let mut generator = Generator::new(0);
    let mut pick = |choices: &[usize]| choices[generator.permutation(choices.len() as u32)[0] as usize];
    for trial in 0..24 {
        let queries = pick(&[1, 33, 130, 257, 520]);
        let keys = pick(&[5, 129, 300, 1030]);
        let [key_heads, group, size, value_size] = [&[1, 2][..], &[1, 3], &[3, 8], &[2, 35]].map(&mut pick);
        let heads = key_heads * group;
        let window = pick(&[2, 150, usize::MAX, usize::MAX]);
        let is_causal = trial % 2 == 0;
        let from_bottom = trial % 3 == 0;
        let options = AttentionOptions::default()
            .enable_gqa(true)
            .is_causal(is_causal)
            .alignment(if from_bottom { CausalAlignment::BottomRight } else { CausalAlignment::TopLeft })
            .sliding_window(window)
            .dropout_p(pick(&[0, 0, 3]) as f64 / 10.0)
            .seed(trial);
        // Whole tiles are hidden, whole tiles are left, and so are the first keys of some rows.
        let mask_rows = pick(&[0, 1, queries]);
        let attends = |i: usize, j: usize| mask_rows == 0 || ((i % mask_rows / 100 + j / 260) % 2 == 1 && j != 300);
        let mask = Tensor::from_iter((0..mask_rows * keys).map(|at| u8::from(attends(at / keys, at % keys))), CPU)?;
        let sees = |i: usize, j: usize| {
            let ahead = j as isize - i as isize - if from_bottom { keys as isize - queries as isize } else { 0 };
            attends(i, j) && ahead.unsigned_abs() < window && !(is_causal && ahead > 0)
        };

        let shapes = [
            (heads, queries, size),
            (key_heads, keys, size),
            (key_heads, keys, value_size),
            (heads, queries, value_size),
        ];
        let inputs = [0, 1, 2, 3].map(|index| random(shapes[index], 4 * trial + index as u64));
        let expected = textbook(&inputs, sees, &dropout_factors(heads, queries, keys, options)?)?;
        for (device, dtype) in targets().into_iter().filter(|(_, dtype)| dtype.size_in_bytes() > 2) {
            let [query, key, value, grad] = inputs.each_ref().map(|x| place(x, &device, dtype));
            let mask = (mask_rows > 0).then(|| mask.reshape((mask_rows, keys))?.to_device(&device)).transpose()?;
            let attend = |x: &[Tensor]| scaled_dot_product_attention(&x[0], &x[1], &x[2], mask.as_ref(), options);
            for (actual, expected) in through_autograd(attend, &[query, key, value], &grad)?.iter().zip(&expected) {
                check_close(&values(actual), expected, 0.0, 64.0 * epsilon(dtype) * largest(expected).max(1.0))
                    .with_context(|| format!("{shapes:?}, {options:?}, {mask_rows} rows of mask, {dtype:?}"))?;
            }
        }
    }
    Ok(())
}

#[test]
fn dropout_drops_its_share_and_no_two_rows_alike() -> Result<()> {
    let factors = dropout_factors(2, 600, 200, AttentionOptions::default().dropout_p(0.25).seed(1))?.concat();
    let dropped = factors.concat().iter().filter(|&&factor| factor == 0.0).count() as f64;
    // Five standard deviations.
    assert!((dropped - 60_000.0).abs() < 5.0 * (240_000.0 * 0.25 * 0.75f64).sqrt(), "{dropped}");
    let rows = std::collections::HashSet::<_>::from_iter(factors.iter().map(|row| format!("{row:?}")));
    assert_eq!(rows.len(), 1200);
    Ok(())
}
