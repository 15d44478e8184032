//! Runs a cell along a sequence, and back again.
//!
//! Only the hidden state's product is taken step by step. The input's, and those for the weights' gradients, are taken
//! once for the whole sequence. Half types are widened first, so the state is never rounded on its way.

use candle_core::{DType, Result, Shape, Tensor};

use super::cell::{Backward, Cell, State, order};
use super::composed;
use super::weights::RecurrentWeights;
use crate::autograd::{Gradient, Op, Term, Terms};
use crate::backend::{
    add, add_into, add_product_into, cast, concatenate, dense, filled, product, sum_columns, unrounded_product,
};
use crate::ops::composition::fused_op;
use crate::ops::views::{narrow, reshape};
use crate::tensor::{compute_dtype, is_half};

/// The caller has checked that its tensors fit each other.
#[derive(Clone, Copy)]
pub struct Recurrence<'a> {
    pub cell: &'static dyn Cell,
    pub weights: &'a RecurrentWeights,
    /// `(length, batch, features)`, and not empty along the first.
    pub x: &'a Tensor,
    /// Each of its tensors is `(batch, size)`.
    pub first: &'a State,
    pub is_reversed: bool,
}

/// The indexes of the op's inputs. An absent input is replaced by a placeholder that needs no gradient.
#[derive(Clone, Copy)]
enum Operand {
    Sequence,
    Hidden,
    CellState,
    InputWeight,
    HiddenWeight,
    InputBias,
    HiddenBias,
    Projection,
}

const INPUTS: usize = 8;

impl Recurrence<'_> {
    /// The hidden state after each step, and the last state.
    pub fn run(self) -> Result<(Tensor, State)> {
        let RecurrentWeights { input, hidden, biases, projection } = self.weights;
        let absent = self.x.detach();
        let [input_bias, hidden_bias] = biases.as_ref().map_or([&absent; 2], <[_; 2]>::each_ref);
        let cell_state = self.first.cell_state.as_ref().unwrap_or(&absent);
        let projection = projection.as_ref().unwrap_or(&absent);
        let inputs: [_; INPUTS] =
            [self.x, &self.first.hidden, cell_state, input, hidden, input_bias, hidden_bias, projection];
        let op = self.op(&inputs)?;

        let dtype = self.x.dtype();
        let needs_grad: [bool; INPUTS] = std::array::from_fn(|index| op.needs_grad(index));
        let (sweep, hiddens, last) = Sweep::forward(&self, needs_grad)?;
        let (length, batch, _) = self.x.dims3()?;
        let mut sequence = concatenate(&Vec::from_iter(&hiddens), 0)?;
        if is_half(dtype) {
            sequence = cast(&sequence.into_tensor(), dtype)?;
        }
        let mut outputs = vec![sequence.with_shape((length, batch, last.hidden.dim(1)?))];
        if let Some(cell_state) = last.cell_state {
            outputs.push(cast(&cell_state, dtype)?);
        }

        let recorded = op.record_many(outputs, move |_, gradients| sweep.terms(sweep.backward(gradients)?))?;
        let mut outputs = recorded.into_iter();
        let sequence = outputs.next().expect("it was recorded");
        let last_step = if self.is_reversed { 0 } else { length - 1 };
        let hidden = reshape(&narrow(&sequence, 0, last_step, 1)?, self.first.hidden.shape())?;
        Ok((sequence, State { hidden, cell_state: outputs.next() }))
    }

    fn op(&self, inputs: &[&Tensor; INPUTS]) -> Result<Op> {
        let &Self { cell, is_reversed, .. } = self;
        let has_biases = self.weights.biases.is_some();
        let has_projection = self.weights.projection.is_some();
        fused_op(cell.name(), inputs, move |inputs| {
            let operand = |operand: Operand| inputs[operand as usize].clone();
            let weights = RecurrentWeights {
                input: operand(Operand::InputWeight),
                hidden: operand(Operand::HiddenWeight),
                biases: has_biases.then(|| [Operand::InputBias, Operand::HiddenBias].map(operand)),
                projection: has_projection.then(|| operand(Operand::Projection)),
            };
            let cell_state = cell.has_cell_state().then(|| operand(Operand::CellState));
            let first = State { hidden: operand(Operand::Hidden), cell_state };
            composed::run(cell, &weights, &operand(Operand::Sequence), first, is_reversed)
        })
    }
}

/// What the backward pass reads, in f32 or f64. A matrix has a row for each step and sample.
struct Sweep {
    cell: &'static dyn Cell,
    is_reversed: bool,
    needs_grad: [bool; INPUTS],
    /// The input's shape and dtype.
    shape: Shape,
    dtype: DType,
    x: Tensor,
    weights: RecurrentWeights,
    gates: Tensor,
    /// In the order of the sequence.
    steps: Vec<Step>,
}

struct Step {
    before: State,
    saved: Option<Tensor>,
    unprojected: Option<Tensor>,
}

/// The gradients of all steps, from which the operands' gradients are computed.
struct StepGradients {
    of_input_gates: Tensor,
    of_hidden_gates: Tensor,
    of_hiddens: Tensor,
    of_first_hidden: Tensor,
    of_first_cell_state: Option<Tensor>,
}

fn joined<'a>(matrices: impl IntoIterator<Item = &'a Tensor>) -> Result<Tensor> {
    Ok(concatenate(&Vec::from_iter(matrices), 0)?.into_tensor())
}

impl Sweep {
    /// Also gives the hidden state after each step, and the last state.
    fn forward(call: &Recurrence, needs_grad: [bool; INPUTS]) -> Result<(Self, Vec<Tensor>, State)> {
        let &Recurrence { cell, is_reversed, .. } = call;
        let wide = compute_dtype(call.x.dtype());
        let widened = |tensor: &Tensor| dense(&tensor.detach(), wide);
        let weights = RecurrentWeights { biases: None, ..call.weights.clone() }.map(widened)?;
        let (input_bias, hidden_bias) = match &call.weights.biases {
            Some([input, hidden]) if cell.gates_are_additive() => (Some(add(input, hidden, wide)?.into_tensor()), None),
            Some([input, hidden]) => (Some(widened(input)?), Some(widened(hidden)?)),
            None => (None, None),
        };
        let (length, batch, features) = call.x.dims3()?;
        let x = widened(call.x)?.reshape((length * batch, features))?;
        let gates = unrounded_product(&x, &weights.input.t()?, input_bias.as_ref())?;

        // A product of few rows is fastest where the other side's rows are contiguous, which repays a copy.
        let transposed = |weight: &Tensor| if length > 1 { dense(&weight.t()?, wide) } else { weight.t() };
        let hidden_weight = transposed(&weights.hidden)?;
        let projection = weights.projection.as_ref().map(transposed).transpose()?;
        let mut state = call.first.map(widened)?;
        let mut steps = Vec::new();
        let mut hiddens = Vec::new();
        for time in order(length, is_reversed) {
            let gates = gates.narrow(0, time * batch, batch)?;
            let mut next = cell.forward(&gates, &state, &hidden_weight, hidden_bias.as_ref())?;
            let mut unprojected = None;
            if let Some(projection) = &projection {
                let projected = product(&next.after.hidden, projection)?;
                unprojected = Some(std::mem::replace(&mut next.after.hidden, projected));
            }
            hiddens.push(next.after.hidden.clone());
            let before = std::mem::replace(&mut state, next.after);
            if needs_grad.contains(&true) {
                steps.push(Step { before, saved: next.saved, unprojected });
            }
        }
        if is_reversed {
            steps.reverse();
            hiddens.reverse();
        }
        let shape = call.x.shape().clone();
        let dtype = call.x.dtype();
        Ok((Self { cell, is_reversed, needs_grad, shape, dtype, x, weights, gates, steps }, hiddens, state))
    }

    /// Goes through the steps from the last. `gradients` are those of the op's outputs.
    fn backward(&self, gradients: Vec<Option<Gradient>>) -> Result<StepGradients> {
        let (length, batch, _) = self.shape.dims3()?;
        let wide = self.x.dtype();
        let own_copy = |gradient: Option<&Gradient>, shape: Shape| match gradient {
            Some(gradient) => Ok(cast(gradient, wide)?.with_shape(shape).into_tensor()),
            None => filled(0.0, shape, wide, self.x.device()),
        };
        let State { hidden, cell_state } = &self.steps[0].before;
        // Each step adds to the gradient of the hidden state before it.
        let of_hiddens = own_copy(gradients[0].as_ref(), (length * batch, hidden.dim(1)?).into())?;
        let of_first_hidden = own_copy(None, hidden.shape().clone())?;
        let mut of_cell_state = cell_state
            .as_ref()
            .map(|cell_state| own_copy(gradients[1].as_ref(), cell_state.shape().clone()))
            .transpose()?;

        let rows = |matrix: &Tensor, time: usize| matrix.narrow(0, time * batch, batch);
        let times = Vec::from_iter(order(length, !self.is_reversed));
        let mut of_gates = Vec::new();
        for (turn, &time) in times.iter().enumerate() {
            let Step { before, saved, .. } = &self.steps[time];
            let mut hidden = rows(&of_hiddens, time)?;
            if let Some(projection) = &self.weights.projection {
                hidden = product(&hidden, projection)?;
            }
            let grad = State { hidden, cell_state: of_cell_state };
            let Backward { gates, hidden_gates, hidden: bypassing_gates, cell_state } =
                self.cell.backward(&rows(&self.gates, time)?, before, saved.as_ref(), &grad)?;
            of_cell_state = cell_state;

            let of_earlier_hidden = match times.get(turn + 1) {
                Some(&earlier) => rows(&of_hiddens, earlier)?,
                None => of_first_hidden.clone(),
            };
            add_product_into(&of_earlier_hidden, hidden_gates.as_ref().unwrap_or(&gates), &self.weights.hidden)?;
            if let Some(term) = &bypassing_gates {
                add_into(&of_earlier_hidden, term)?;
            }
            of_gates.push((gates, hidden_gates));
        }
        if !self.is_reversed {
            of_gates.reverse();
        }

        let of_input_gates = joined(of_gates.iter().map(|(gates, _)| gates))?;
        let of_hidden_gates = if self.cell.gates_are_additive() {
            of_input_gates.clone()
        } else {
            joined(of_gates.iter().flat_map(|(_, gates)| gates))?
        };
        Ok(StepGradients {
            of_input_gates,
            of_hidden_gates,
            of_hiddens,
            of_first_hidden,
            of_first_cell_state: of_cell_state,
        })
    }

    fn terms(&self, gradients: StepGradients) -> Result<Terms> {
        let StepGradients { of_input_gates, of_hidden_gates, of_hiddens, of_first_hidden, of_first_cell_state } =
            gradients;
        let term = |operand: Operand, gradient: &dyn Fn() -> Result<Tensor>| -> Result<Option<Term>> {
            if !self.needs_grad[operand as usize] {
                return Ok(None);
            }
            Ok(Some(Gradient::exclusive(dense(&gradient()?, self.dtype)?).into()))
        };
        let summed = |gates| Ok(sum_columns(gates, self.x.dtype())?.into_tensor());
        Ok(vec![
            term(Operand::Sequence, &|| product(&of_input_gates, &self.weights.input)?.reshape(&self.shape))?,
            term(Operand::Hidden, &|| Ok(of_first_hidden.clone()))?,
            term(Operand::CellState, &|| {
                Ok(of_first_cell_state.clone().expect("only a cell with a cell state needs its gradient"))
            })?,
            term(Operand::InputWeight, &|| product(&of_input_gates.t()?, &self.x))?,
            term(Operand::HiddenWeight, &|| {
                product(&of_hidden_gates.t()?, &joined(self.steps.iter().map(|step| &step.before.hidden))?)
            })?,
            term(Operand::InputBias, &|| summed(&of_input_gates))?,
            term(Operand::HiddenBias, &|| summed(&of_hidden_gates))?,
            term(Operand::Projection, &|| {
                product(&of_hiddens.t()?, &joined(self.steps.iter().flat_map(|step| &step.unprojected))?)
            })?,
        ])
    }
}
