//! One step of a recurrence. Its tensors are in f32 or f64, with a row for each sample.

use candle_core::{Result, Tensor};

use crate::formula::{Formula, Real};
use crate::ops::unary::Unary;

pub trait Cell: Send + Sync {
    fn name(&self) -> &'static str;

    /// How many times `hidden_size` rows the weights have.
    fn gate_count(&self) -> usize;

    /// Whether it has a cell state besides the hidden state, as an LSTM does.
    fn has_cell_state(&self) -> bool;

    /// Whether the gates are the plain sum of the input's part and the hidden state's, so that one bias serves both.
    fn gates_are_additive(&self) -> bool;

    /// `gates` holds the input's contribution to the gates, and may be overwritten. `weight` is the hidden weight,
    /// transposed. `bias` is the hidden bias, unless it was folded into the input's.
    fn forward(&self, gates: &Tensor, before: &State, weight: &Tensor, bias: Option<&Tensor>) -> Result<Forward>;

    /// `gates` is as the forward step left it, and `grad` holds the gradients of the state after the step.
    fn backward(&self, gates: &Tensor, before: &State, saved: Option<&Tensor>, grad: &State) -> Result<Backward>;

    /// The forward step in ops that can be differentiated again, from the two contributions to the gates.
    fn composed_step(&self, of_input: &Tensor, of_hidden: &Tensor, before: &State) -> Result<State>;
}

#[derive(Clone)]
pub struct State {
    pub hidden: Tensor,
    pub cell_state: Option<Tensor>,
}

impl State {
    pub fn map(&self, function: impl Fn(&Tensor) -> Result<Tensor>) -> Result<Self> {
        self.zip(self, |tensor, _| function(tensor))
    }

    /// `function` of the two hidden states, and of the two cell states.
    pub fn zip(&self, other: &Self, function: impl Fn(&Tensor, &Tensor) -> Result<Tensor>) -> Result<Self> {
        let cell_states = self.cell_state.as_ref().zip(other.cell_state.as_ref());
        let cell_state = cell_states.map(|(own, other)| function(own, other)).transpose()?;
        Ok(Self { hidden: function(&self.hidden, &other.hidden)?, cell_state })
    }
}

pub struct Forward {
    pub after: State,
    /// What else the backward step reads.
    pub saved: Option<Tensor>,
}

/// The gradients of one step.
pub struct Backward {
    /// The gradient of the input's contribution to the gates.
    pub gates: Tensor,
    /// The gradient of the hidden state's contribution, if it differs from `gates`.
    pub hidden_gates: Option<Tensor>,
    /// The part of the previous hidden state's gradient that bypasses the gates.
    pub hidden: Option<Tensor>,
    pub cell_state: Option<Tensor>,
}

/// The `N` gates, which lie side by side.
pub fn split<const N: usize>(gates: &Tensor) -> Result<Vec<Tensor>> {
    let size = gates.dim(1)? / N;
    (0..N).map(|gate| gates.narrow(1, gate * size, size)).collect()
}

/// The time steps, in the order in which they are visited.
pub fn order(length: usize, is_reversed: bool) -> impl Iterator<Item = usize> {
    (0..length).map(move |turn| if is_reversed { length - 1 - turn } else { turn })
}

pub fn sigmoid(x: &Tensor) -> Result<Tensor> {
    Unary::new::<Squash, 1>([0.0]).apply(x)
}

pub fn tanh(x: &Tensor) -> Result<Tensor> {
    Unary::new::<Squash, 1>([1.0]).apply(x)
}

/// The sigmoid, or with an option of 1, tanh. Only composed steps use it, so one set of kernels serves both.
struct Squash;

impl Formula<1> for Squash {
    const NAME: &str = "recurrent gate";
    const OPTIONS: [&str; 1] = ["is_tanh"];

    #[inline(always)]
    fn value<R: Real>(x: R, [is_tanh]: [R; 1]) -> R {
        R::select(is_tanh.equals(1.0), x.tanh(), x.sigmoid())
    }
}

/// The sigmoid's derivative, from its output `y`.
#[inline(always)]
pub fn sigmoid_slope<R: Real>(y: R) -> R {
    y.mul_add(-y, y)
}

/// The derivative of tanh, from its output `y`.
#[inline(always)]
pub fn tanh_slope<R: Real>(y: R) -> R {
    y.mul_add(-y, 1.0)
}
