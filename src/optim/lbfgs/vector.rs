//! Arithmetic on untracked vectors of f32 or f64. Each number that it gives waits for a GPU.

use candle_core::{Result, Tensor};

use crate::backend::{Kernel, Launch};
use crate::formula::{Map, Real};
use crate::ops::{mul_as, vector_norm};
use crate::tensor::elements;

fn number(scalar: &Tensor) -> Result<f64> {
    Ok(elements(scalar)?[0])
}

pub fn dot(a: &Tensor, b: &Tensor) -> Result<f64> {
    number(&mul_as(a, b, &().into(), a.dtype())?)
}

pub fn norm(x: &Tensor, order: f64) -> Result<f64> {
    number(&vector_norm(x, order, 0)?)
}

/// `x + factor · direction`.
pub fn moved(x: &Tensor, factor: f64, direction: &Tensor) -> Result<Tensor> {
    const KERNEL: Kernel = Kernel::map::<Move, _, _, _>();
    let [sum] = Launch::new("LBFGS", &KERNEL, x).options(&[factor]).read(x)?.read(direction)?.write(x.dtype()).run()?;
    Ok(sum.into_tensor())
}

struct Move;

impl Map<2, 1, 1> for Move {
    #[inline(always)]
    fn apply<R: Real>([x, direction]: [R; 2], [factor]: [R; 1]) -> [R; 1] {
        [direction.mul_add(factor, x)]
    }
}
