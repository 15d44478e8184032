//! Tensors whose channels are last in memory.

use anyhow::Result;
use candle_core::{ModuleT, Tensor, Var};
use candle_layers::functional::{add, avg_pool2d, cat, mul, narrow, transpose};
use candle_layers::*;
use serde_json::json;

use super::{build, counting};
use crate::common::*;

/// The same values, as a pool leaves them.
fn pooled(x: &Tensor) -> candle_core::Result<Tensor> {
    avg_pool2d(x, AvgPool2dOptions::new(1))
}

type Step = fn(&Tensor) -> candle_core::Result<Tensor>;

const KEEPING_THE_ORDER: [Step; 9] = [
    |x| relu(x, ReLUOptions::default()),
    |x| silu(x, SiLUOptions::default()),
    |x| prelu(x, &random(5, 1)),
    |x| dropout(x, DropoutFuncOptions::default().seed(1)),
    |x| functional::dropout2d(x, DropoutFuncOptions::default().seed(1)),
    |x| functional::group_norm(x, 1, None, None, 1e-5),
    |x| add(&random(x.shape(), 2), x),
    |x| mul(x, random((5, 1, 1), 3)),
    |x| cat(&[x, x], 1),
];

const OTHERS: [Step; 6] = [
    |x| x.sqr()? + relu(x, ReLUOptions::default())?,
    |x| x.flatten_from(1),
    |x| softmax(x, SoftmaxOptions::default().dim(1)),
    |x| narrow(&transpose(x, 1, 3)?, 1, 1, 2),
    |x| autograd::recompute([x], |[x]| tanh(&pooled(x)?, TanhOptions::default())),
    |x| LayerNorm::new_no_bias(random(4, 4), 1e-5).forward_t(x, false),
];

#[test]
fn the_order_changes_no_value_and_no_gradient() -> Result<()> {
    let x = [random((2, 5, 3, 4), 0)];
    for (index, step) in KEEPING_THE_ORDER.into_iter().chain(OTHERS).enumerate() {
        let upstream = random(step(&x[0])?.shape(), 9);
        let plain = through_autograd(|x| step(&x[0]), &x, &upstream)?;
        let reordered = through_autograd(|x| step(&pooled(&x[0])?), &x, &upstream)?;
        for (reordered, plain) in reordered.iter().zip(&plain) {
            assert_eq!(values(reordered), values(plain), "step {index}");
        }
    }
    Ok(())
}

#[test]
fn our_ops_keep_the_channels_last_whoever_put_them_there() -> Result<()> {
    let x = random((2, 5, 3, 4), 0);
    let permuted = random((2, 3, 4, 5), 0).permute((0, 3, 1, 2))?;
    for (index, step) in KEEPING_THE_ORDER.into_iter().enumerate() {
        for x in [pooled(&x)?, pooled(Var::from_tensor(&x)?.as_tensor())?, permuted.clone()] {
            assert!(step(&x)?.permute((0, 2, 3, 1))?.is_contiguous(), "step {index}");
        }
        assert!(step(&x.t()?)?.is_contiguous(), "step {index}");
    }
    Ok(())
}

#[test]
fn the_gradients_of_parameters_are_contiguous() -> Result<()> {
    let conv =
        |groups| json!({"type": "conv2d", "in_channels": 4, "out_channels": 4, "kernel_size": 2, "groups": groups});
    let model = build(json!([conv(1), {"type": "batch_norm2d", "num_features": 4}, "relu", conv(4)]))?;
    let gradients = autograd::backward(&model.forward(&random((2, 4, 5, 5), 0))?)?;
    assert!(model.parameters().iter().all(|parameter| gradients.get(parameter).unwrap().is_contiguous()));
    Ok(())
}

#[test]
fn the_order_of_a_result_depends_on_nothing_that_ran_before() -> Result<()> {
    let pool = || avg_pool2d(&counting((2, 3, 4, 4)), AvgPool2dOptions::new(2));
    let x = pool()?;
    let strides = || tanh(&x, Default::default()).unwrap().stride().to_vec();
    assert_eq!(strides(), [12, 1, 6, 3]);
    (0..200).try_for_each(|_| pool().map(drop))?;
    assert_eq!(strides(), [12, 1, 6, 3]);
    assert_eq!(std::thread::scope(|scope| scope.spawn(strides).join().unwrap()), [12, 1, 6, 3]);
    Ok(())
}
