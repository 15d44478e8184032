//! One step of a recurrence. Its tensors are in f32 or f64, with a row for each sample.

use candle_core::{Result, Tensor};

use crate::formula::Real;

pub trait Cell: Send + Sync {
    fn name(&self) -> &'static str;

    /// How many times `hidden_size` rows the weights have.
    fn gate_count(&self) -> usize;

    /// Whether it has a state besides its output.
    fn has_memory(&self) -> bool;

    /// Whether the gates are the plain sum of the input's part and the hidden state's, so that one bias serves both.
    fn sums_its_parts(&self) -> bool;

    /// `gates` holds the input's part of them, and may be overwritten. `weight` is the transpose of the hidden one, and
    /// `bias` the hidden one where it is apart.
    fn forward(&self, gates: &Tensor, before: &State, weight: &Tensor, bias: Option<&Tensor>) -> Result<Forward>;

    /// `gates` is as the forward step left it, and `grad` holds the gradients of the state after the step.
    fn backward(&self, gates: &Tensor, before: &State, kept: Option<&Tensor>, grad: &State) -> Result<Backward>;
}

#[derive(Clone)]
pub struct State {
    pub hidden: Tensor,
    pub memory: Option<Tensor>,
}

pub struct Forward {
    pub after: State,
    /// What else the backward step reads.
    pub kept: Option<Tensor>,
}

/// The gradients of one step.
pub struct Backward {
    /// That of the input's part of the gates.
    pub gates: Tensor,
    /// That of the hidden state's part, if it is another.
    pub hidden_gates: Option<Tensor>,
    /// What the earlier hidden state gets besides what comes through the gates.
    pub hidden: Option<Tensor>,
    pub memory: Option<Tensor>,
}

/// The `N` gates, which lie side by side.
pub fn split<const N: usize>(gates: &Tensor) -> Result<Vec<Tensor>> {
    let size = gates.dim(1)? / N;
    (0..N).map(|gate| gates.narrow(1, gate * size, size)).collect()
}

/// From the sigmoid's value.
#[inline(always)]
pub fn sigmoid_slope<R: Real>(y: R) -> R {
    y.mul_add(-y, y)
}

/// From the value of tanh.
#[inline(always)]
pub fn tanh_slope<R: Real>(y: R) -> R {
    y.mul_add(-y, 1.0)
}
