//! The layers and directions of an LSTM or a GRU.

use candle_core::{DType, Device, Result, Tensor, bail};
use candle_nn::VarBuilder;

use super::plan::Plan;
use crate::activation::DropoutOptions;
use crate::backend::filled;
use crate::init::{Init, UniformOptions};
use crate::layer::parameter::{parameter, stored_parameter};
use crate::ops::{Recurrence, cat, narrow, reshape, transpose};
use crate::random::{Generator, Stream};
use crate::tree::{Field, FieldKind, Visitor, VisitorMut};

/// The parameters, and what the dropout between the layers draws from.
#[derive(Clone, Debug)]
pub struct Stack {
    names: Vec<String>,
    tensors: Vec<Tensor>,
    pub stream: Stream,
}

/// The hidden states, and then any cell states. Each has a slice for each layer and direction.
pub type States = Vec<Tensor>;

fn initialiser(plan: &Plan) -> Init {
    let bound = (plan.hidden_size as f64).sqrt().recip();
    Init::Uniform(UniformOptions::default().a(-bound).b(bound))
}

impl Stack {
    pub fn new(plan: &Plan, dtype: DType, device: &Device, generator: &mut Generator) -> Result<Self> {
        generator.rewind_on_error(|generator| {
            let stream = generator.stream();
            Self::make(plan, stream, |_, shape| parameter(&initialiser(plan), shape, dtype, device, generator))
        })
    }

    pub fn from_builder(plan: &Plan, builder: &VarBuilder) -> Result<Self> {
        Self::make(plan, Stream::default(), |name, shape| stored_parameter(builder, name, shape, &initialiser(plan)))
    }

    fn make(plan: &Plan, stream: Stream, mut make: impl FnMut(&str, Vec<usize>) -> Result<Tensor>) -> Result<Self> {
        let (names, shapes): (Vec<_>, Vec<_>) = plan.parameters().into_iter().unzip();
        let tensors = names.iter().zip(shapes).map(|(name, shape)| make(name, shape)).collect::<Result<_>>()?;
        Ok(Self { names, tensors, stream })
    }

    pub fn reset(&self, plan: &Plan, generator: &mut Generator) -> Result<()> {
        self.tensors.iter().try_for_each(|tensor| initialiser(plan).fill(tensor, generator))
    }

    pub fn forward(&self, plan: &Plan, x: &Tensor, states: &[&Tensor], train: bool) -> Result<(Tensor, States)> {
        run(plan, x, states, &self.tensors, train.then_some(&self.stream))
    }
}

impl Field for Stack {
    fn visit_field<'a>(&'a self, _: &str, kind: FieldKind, visitor: Visitor<'_, 'a>) {
        self.names.iter().zip(&self.tensors).for_each(|(name, tensor)| tensor.visit_field(name, kind, visitor));
    }

    fn visit_field_mut(&mut self, _: &str, kind: FieldKind, visitor: VisitorMut) -> Result<()> {
        self.names
            .iter()
            .zip(&mut self.tensors)
            .try_for_each(|(name, tensor)| tensor.visit_field_mut(name, kind, visitor))
    }
}

/// For `functional::lstm` and `functional::gru`, which have no seed for dropout.
pub fn run_without_dropout(
    plan: &Plan,
    x: &Tensor,
    states: &[&Tensor],
    parameters: &[Tensor],
) -> Result<(Tensor, States)> {
    if plan.dropout != 0.0 {
        bail!("{}: dropout is {}, but only the layer can drop anything", plan.cell.name(), plan.dropout)
    }
    run(plan, x, states, parameters, None)
}

/// With no `states` it starts from zeros, and with no `stream` it drops nothing.
fn run(
    plan: &Plan,
    x: &Tensor,
    states: &[&Tensor],
    parameters: &[Tensor],
    stream: Option<&Stream>,
) -> Result<(Tensor, States)> {
    let name = plan.cell.name();
    if !(2..=3).contains(&x.rank()) {
        bail!("{name}: the input must have 2 or 3 dimensions, but has shape {:?}", x.dims())
    }
    if let Err(cause) = plan.output_dims(x.dims().iter().copied().map(Some).collect()) {
        bail!("{name}: the input has shape {:?}, but {cause}", x.dims())
    }
    let weights = plan.weights(x, parameters)?;
    let mut sequence = match (x.dims(), plan.batch_first) {
        (&[length, size], _) => reshape(x, (length, 1, size))?,
        (_, true) => transpose(x, 0, 1)?,
        (_, false) => x.clone(),
    };
    let (length, batch, _) = sequence.dims3()?;

    let has_cell_state = plan.cell.has_cell_state();
    let sizes = if has_cell_state { vec![plan.output_size(), plan.hidden_size] } else { vec![plan.output_size()] };
    let state_shape = |size| if x.rank() == 2 { vec![weights.len(), size] } else { vec![weights.len(), batch, size] };
    for ((state, &size), role) in states.iter().zip(&sizes).zip(["the hidden state", "the cell state"]) {
        plan.check_tensor(x, role, state, &state_shape(size))?;
    }
    let first_state = |kind: usize, index| match states.get(kind) {
        Some(state) => reshape(&narrow(state, 0, index, 1)?, (batch, sizes[kind])),
        None => filled(0.0, (batch, sizes[kind]), x.dtype(), x.device()),
    };

    let mut last_states = vec![Vec::new(); sizes.len()];
    for (layer, directions) in weights.chunks(plan.directions()).enumerate() {
        if layer > 0
            && let Some(stream) = stream
            && let Some(dropout) = DropoutOptions::default().p(plan.dropout).call(true, stream)
        {
            sequence = dropout.apply(&sequence)?;
        }
        let mut outputs = Vec::new();
        for (direction, weights) in directions.iter().enumerate() {
            let index = layer * plan.directions() + direction;
            let is_reversed = direction == 1;
            let hidden = first_state(0, index)?;
            let cell_state = if has_cell_state { Some(first_state(1, index)?) } else { None };
            let call = Recurrence {
                cell: plan.cell,
                weights,
                x: &sequence,
                hidden: &hidden,
                cell_state: cell_state.as_ref(),
                is_reversed,
            };
            let (output, cell_state) = call.run()?;
            let last_step = if is_reversed { 0 } else { length - 1 };
            last_states[0].push(narrow(&output, 0, last_step, 1)?);
            if let Some(cell_state) = cell_state {
                last_states[1].push(cell_state);
            }
            outputs.push(output);
        }
        sequence = if plan.bidirectional { cat(&outputs, 2)? } else { outputs.remove(0) };
    }

    if plan.batch_first && x.rank() == 3 {
        sequence = transpose(&sequence, 0, 1)?;
    }
    let mut dims = x.dims().to_vec();
    dims[x.rank() - 1] = sequence.dim(2)?;
    let output = reshape(&sequence, dims)?;
    let mut stacked = Vec::new();
    for (parts, &size) in last_states.iter().zip(&sizes) {
        stacked.push(reshape(&cat(parts.as_slice(), 0)?, state_shape(size))?);
    }
    Ok((output, stacked))
}
