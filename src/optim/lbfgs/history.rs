//! The latest moves and their changes of the gradient, which stand in for the inverse of the Hessian.

use std::collections::VecDeque;

use candle_core::{Result, Tensor};

use super::vector::{dot, moved};
use crate::ops::{mul, sub};

/// A pair with less curvature would make the estimate unstable.
const LEAST_CURVATURE: f64 = 1e-10;

#[derive(Clone, Debug, Default)]
pub struct History {
    /// The oldest first.
    pub pairs: VecDeque<Pair>,
    /// The latest move, and the gradient before it.
    pub latest: Option<[Tensor; 2]>,
}

#[derive(Clone, Debug)]
pub struct Pair {
    pub movement: Tensor,
    pub gradient_change: Tensor,
    /// Their dot product.
    curvature: f64,
}

impl Pair {
    pub fn new(movement: Tensor, gradient_change: Tensor) -> Result<Self> {
        Ok(Self { curvature: dot(&gradient_change, &movement)?, movement, gradient_change })
    }
}

impl History {
    /// Completes the latest pair with the `gradient` after its move, and keeps at most `size`.
    pub fn learn(&mut self, gradient: &Tensor, size: usize) -> Result<()> {
        let Some([movement, before]) = self.latest.take() else { return Ok(()) };
        let pair = Pair::new(movement, sub(gradient, before)?)?;
        if pair.curvature > LEAST_CURVATURE {
            self.pairs.push_back(pair);
            self.pairs.drain(..self.pairs.len().saturating_sub(size));
        }
        Ok(())
    }

    /// Newton's direction under the estimate, by the two-loop recursion.
    pub fn direction(&self, gradient: &Tensor) -> Result<Tensor> {
        let mut direction = mul(gradient, -1.0)?;
        let mut shares = Vec::new();
        for Pair { movement, gradient_change, curvature } in self.pairs.iter().rev() {
            let share = dot(movement, &direction)? / curvature;
            direction = moved(&direction, -share, gradient_change)?;
            shares.push(share);
        }
        if let Some(Pair { gradient_change, curvature, .. }) = self.pairs.back() {
            direction = mul(&direction, curvature / dot(gradient_change, gradient_change)?)?;
        }
        for (Pair { movement, gradient_change, curvature }, share) in self.pairs.iter().zip(shares.iter().rev()) {
            direction = moved(&direction, share - dot(gradient_change, &direction)? / curvature, movement)?;
        }
        Ok(direction)
    }
}
