//! `linear_cross_entropy` against the two ops that it fuses, which other tests hold against PyTorch.

use anyhow::Result;
use candle_core::{DType, Module, Tensor};
use candle_layers::loss::*;
use candle_layers::*;

use super::random_variable;
use crate::CPU;
use crate::common::*;

#[test]
fn several_chunks_with_a_tied_weight_and_a_second_backward_pass() -> Result<()> {
    const CLASSES: usize = 70_000;
    let table = Embedding::new(random_variable((CLASSES, 3), 0), 3);
    let bias = random_variable(CLASSES, 1);
    let ids = Tensor::from_iter((0..250).map(|index| index * 277 % 1000), CPU)?.to_dtype(DType::I64)?;
    let targets = Tensor::from_iter((0..250i64).map(|index| if index % 7 == 0 { -100 } else { index * 271 }), CPU)?;
    for reduction in [Reduction::Mean, Reduction::None] {
        let options = CrossEntropyOptions::default().reduction(reduction);
        let results = |loss: Tensor| -> Result<Vec<Vec<f64>>> {
            let scaled = functional::mul(&loss, random(loss.shape(), 2))?;
            let passes = [scaled.backward()?, scaled.backward()?];
            let gradients = passes.iter().flat_map(|pass| [table.weight(), &bias].map(|x| pass.get(x).unwrap()));
            Ok([&loss].into_iter().chain(gradients).map(values).collect())
        };
        let x = table.forward(&ids)?;
        let fused = results(linear_cross_entropy_with(&x, table.weight(), Some(&bias), &targets, options.clone())?)?;
        let logits = Linear::new(table.weight().clone(), Some(bias.clone())).forward(&x)?;
        let apart = results(cross_entropy_with(&logits, &targets, options.clone())?)?;
        for (actual, expected) in fused.iter().zip(&apart) {
            check_close(actual, expected, 0.0, 1e-5 * largest(expected))?;
        }
        let untracked =
            autograd::no_grad(|| linear_cross_entropy_with(&x, table.weight(), Some(&bias), &targets, options))?;
        assert_eq!(values(&untracked), fused[0]);
    }
    Ok(())
}

#[test]
fn no_samples_give_zero_and_what_does_not_fit_is_named() -> Result<()> {
    let weight = random_variable((5, 3), 0);
    let loss = linear_cross_entropy(&random((0, 3), 1), &weight, &Tensor::zeros(0, DType::U32, CPU)?)?;
    assert_eq!(values(&loss), [0.0]);
    assert_eq!(values(autograd::backward(&loss)?.get(&weight).unwrap()), [0.0; 15]);

    let targets = Tensor::new(&[1u32, 5], CPU)?;
    let refused = |shape: &[usize], phrase| {
        assert_refused(linear_cross_entropy(&random(shape, 1), &weight, &targets), &["linear_cross_entropy", phrase]);
    };
    refused(&[2, 3], "target 5 (at position 1)");
    refused(&[2, 4], "in_features is 3");
    refused(&[1, 2, 3], "targets of shape [2]");
    refused(&[], "scalar");
    Ok(())
}
