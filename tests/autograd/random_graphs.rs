//! Seeded random graphs of our ops and candle's, beside the same graphs of candle's alone in f64.

use anyhow::{Context, Result};
use candle_core::{DType, Module, Tensor};
use candle_layers::{LayerNorm, Linear, RMSNorm, SoftmaxOptions, autograd, functional};
use rand_mt::Mt64;

use crate::common::*;
use crate::{PASSES, gradient, tanh, variable};

/// Every tensor is square, so that any op can take any of them.
pub const SIZE: usize = 4;
const VARIABLES: usize = 3;
const CONSTANTS: usize = 1;

type Outputs = candle_core::Result<Vec<Tensor>>;

/// One op of up to three tensors, written both ways.
pub struct Twins {
    pub ours: fn([&Tensor; 3]) -> Outputs,
    pub stock: fn([&Tensor; 3]) -> Outputs,
}

fn first_row(x: &Tensor) -> candle_core::Result<Tensor> {
    functional::reshape(&functional::narrow(x, 0, 0, 1)?, SIZE)
}

fn stock_normalised(x: &Tensor, weight: &Tensor) -> candle_core::Result<Tensor> {
    x.broadcast_div(&(x.sqr()?.mean_keepdim(1)? + 0.5)?.sqrt()?)?.broadcast_mul(&weight.get(0)?)
}

fn stock_sigmoid(x: &Tensor) -> candle_core::Result<Tensor> {
    (x.neg()?.exp()? + 1.0)?.recip()
}

pub const OPS: &[Twins] = &[
    Twins { ours: |[a, ..]| Ok(vec![tanh(a)?]), stock: |[a, ..]| Ok(vec![a.tanh()?]) },
    Twins { ours: |[a, b, _]| Ok(vec![functional::add(a, b)?]), stock: |[a, b, _]| Ok(vec![(a + b)?]) },
    Twins {
        ours: |[a, b, _]| Ok(vec![functional::add(&first_row(a)?, b)?]),
        stock: |[a, b, _]| Ok(vec![a.get(0)?.broadcast_add(b)?]),
    },
    Twins { ours: |[a, b, _]| Ok(vec![functional::mul(&tanh(a)?, b)?]), stock: |[a, b, _]| Ok(vec![(a.tanh()? * b)?]) },
    Twins {
        ours: |[a, b, _]| Ok(vec![candle_layers::glu_pair(a, b)?]),
        stock: |[a, b, _]| Ok(vec![(stock_sigmoid(a)? * b)?]),
    },
    Twins { ours: |[a, ..]| Ok(vec![functional::transpose(a, 0, 1)?]), stock: |[a, ..]| Ok(vec![a.t()?]) },
    Twins {
        ours: |[a, b, c]| {
            let whole = functional::cat(&[a, b, c], 1)?;
            [1, 3, 8].into_iter().map(|start| functional::narrow(&whole, 1, start, SIZE)).collect()
        },
        stock: |[a, b, c]| {
            let whole = Tensor::cat(&[a, b, c], 1)?;
            [1, 3, 8].into_iter().map(|start| whole.narrow(1, start, SIZE)).collect()
        },
    },
    Twins {
        ours: |[a, b, c]| Ok(vec![Linear::new(b.clone(), Some(first_row(c)?)).forward(&tanh(a)?)?]),
        stock: |[a, b, c]| Ok(vec![a.tanh()?.contiguous()?.matmul(&b.t()?.contiguous()?)?.broadcast_add(&c.get(0)?)?]),
    },
    Twins {
        ours: |[a, ..]| Ok(vec![candle_layers::softmax(a, SoftmaxOptions::default().dim(0))?]),
        stock: |[a, ..]| Ok(vec![a.exp()?.broadcast_div(&a.exp()?.sum_keepdim(0)?)?]),
    },
    Twins {
        ours: |[a, b, _]| Ok(vec![RMSNorm::new(first_row(b)?, 0.5).forward(a)?]),
        stock: |[a, b, _]| Ok(vec![stock_normalised(a, b)?]),
    },
    Twins {
        ours: |[a, b, c]| Ok(vec![LayerNorm::new(first_row(b)?, first_row(c)?, 0.5).forward(a)?]),
        stock: |[a, b, c]| {
            Ok(vec![stock_normalised(&a.broadcast_sub(&a.mean_keepdim(1)?)?, b)?.broadcast_add(&c.get(0)?)?])
        },
    },
    Twins {
        ours: |inputs| {
            Ok(autograd::recompute(inputs, |[a, b, c]| Ok([functional::add(a, &tanh(b)?)?, c.sin()?, a.clone()]))?
                .into())
        },
        stock: |[a, b, c]| Ok(vec![(a + b.tanh()?)?, c.sin()?, a.clone()]),
    },
    Twins { ours: |[a, ..]| Ok(vec![autograd::no_grad(|| tanh(a))?]), stock: |[a, ..]| Ok(vec![a.tanh()?.detach()]) },
];

struct Step {
    op: &'static Twins,
    is_ours: bool,
    /// Counted back from the latest tensor.
    inputs: [usize; 3],
}

struct Graph {
    steps: Vec<Step>,
    /// The tensors that the loss reads, counted back from the last.
    ends: [usize; 3],
}

impl Graph {
    fn random(seed: u64) -> Self {
        let mut generator = Mt64::new(seed);
        let mut below = move |bound: usize| generator.next_u64() as usize % bound;
        // Some graphs are wholly ours, since those pass candle by altogether.
        let stock_in_ten = [0, 2, 5][below(3)];
        let length = 1 + below(24);
        let step = |_| Step {
            op: &OPS[below(OPS.len())],
            is_ours: below(10) >= stock_in_ten,
            inputs: [below(2), below(6), below(100)],
        };
        let steps = Vec::from_iter((0..length).map(step));
        Self { steps, ends: [0, below(4), below(100)] }
    }

    /// The loss has the first variable in it, so that it always depends on one.
    fn loss(&self, leaves: &[Tensor], with_ours: bool) -> Result<Tensor> {
        let mut tensors = leaves.to_vec();
        let back = |tensors: &[Tensor], distance: usize| tensors[tensors.len() - 1 - distance % tensors.len()].clone();
        for step in &self.steps {
            let inputs = step.inputs.map(|distance| back(&tensors, distance));
            let op = if with_ours && step.is_ours { step.op.ours } else { step.op.stock };
            tensors.extend(op(inputs.each_ref())?);
        }
        let mut parts = Vec::from(self.ends.map(|distance| back(&tensors, distance)));
        parts.push(leaves[0].clone());
        let weights = random((parts.len() * SIZE, SIZE), 99).to_dtype(leaves[0].dtype())?;
        let weights = weights.to_device(leaves[0].device())?;
        Ok(if with_ours {
            functional::mul(&functional::cat(&parts, 0)?, &weights)?
        } else {
            (Tensor::cat(&parts, 0)? * weights)?
        })
    }
}

fn leaves(seed: u64, device: &candle_core::Device, dtype: DType) -> Vec<Tensor> {
    let leaf = |index: usize| {
        let values = place(&random((SIZE, SIZE), seed * 10 + index as u64), device, dtype);
        if index < VARIABLES { variable(&values) } else { values }
    };
    (0..VARIABLES + CONSTANTS).map(leaf).collect()
}

#[test]
fn any_mix_of_ops_gives_the_gradients_of_candles_own() -> Result<()> {
    for seed in 0..400 {
        let graph = Graph::random(seed);
        let reference = leaves(seed, crate::CPU, DType::F64);
        let expected_loss = graph.loss(&reference, false)?;
        let expected = expected_loss.backward()?;

        for (device, dtype) in targets().into_iter().filter(|(_, dtype)| dtype.size_in_bytes() > 2) {
            let check = |actual: &[f64], expected: &[f64]| {
                check_close(actual, expected, 0.0, 1000.0 * epsilon(dtype) * largest(expected).max(1.0))
            };
            let leaves = leaves(seed, &device, dtype);
            let loss = graph.loss(&leaves, true)?;
            check(&values(&loss), &values(&expected_loss)).with_context(|| format!("seed {seed}, {dtype:?}"))?;
            // The same graph serves both passes, so the first must leave it as it was.
            for (name, pass) in PASSES {
                let actual = pass(&loss)?;
                for (leaf, twin) in leaves.iter().zip(&reference).take(VARIABLES) {
                    let zeros = || vec![0.0; SIZE * SIZE];
                    let actual = gradient(&actual, leaf).unwrap_or_else(|_| zeros());
                    let expected = gradient(&expected, twin).unwrap_or_else(|_| zeros());
                    check(&actual, &expected).with_context(|| format!("seed {seed}, {dtype:?}, {name}"))?;
                }
            }
        }
    }
    Ok(())
}
