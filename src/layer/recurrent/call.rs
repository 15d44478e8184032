//! One forward pass through the layers and directions of a recurrent layer.

use candle_core::{Result, Tensor, bail};

use super::plan::Plan;
use crate::activation::DropoutOptions;
use crate::backend::filled;
use crate::ops::{CellState, Lengths, Recurrence, RecurrentWeights, cat, narrow, reshape, stack, transpose, unfit};
use crate::random::Stream;

pub struct Call<'a> {
    pub plan: Plan,
    pub x: &'a Tensor,
    /// Each of its tensors has a slice for each layer and direction. With none, they are zeros.
    pub state: Option<CellState>,
    /// With none, no sequence is padded.
    pub lengths: Option<&'a [usize]>,
}

impl Call<'_> {
    /// For `functional::lstm` and its kin, which have no seed for dropout.
    pub fn run_without_dropout(self, parameters: &[Tensor]) -> Result<(Tensor, CellState)> {
        if self.plan.dropout != 0.0 {
            bail!("{}: dropout is {}, but only the layer can drop anything", self.plan.cell.name(), self.plan.dropout)
        }
        self.run(parameters, None)
    }

    /// The output and the last state. With no `stream` it drops nothing.
    pub fn run(self, parameters: &[Tensor], stream: Option<&Stream>) -> Result<(Tensor, CellState)> {
        let Self { plan, x, .. } = self;
        let name = plan.cell.name();
        if !(2..=3).contains(&x.rank()) {
            bail!("{name}: the input must have 2 or 3 dimensions, but has shape {:?}", x.dims())
        }
        let output_dims = plan.output_dims(x.dims().iter().copied().map(Some).collect());
        let output_dims = Vec::from_iter(output_dims.map_err(|cause| unfit(name, x, cause))?.into_iter().flatten());
        let weights = plan.weights(x, parameters)?;
        let is_transposed = plan.batch_first && x.rank() == 3;
        let sequence = match *x.dims() {
            [length, size] => reshape(x, (length, 1, size))?,
            _ if is_transposed => transpose(x, 0, 1)?,
            _ => x.clone(),
        };
        let (length, batch, _) = sequence.dims3()?;
        let first = self.first_state(weights.len(), batch)?;

        let (mut sequence, last) = match self.checked_lengths(length, batch)? {
            None => self.through_layers(sequence, &first, &weights, None, stream)?,
            Some(lengths) => {
                let (sequence, first) = (lengths.sort(&sequence)?, first.map(|state| lengths.sort(state))?);
                let (sequence, last) = self.through_layers(sequence, &first, &weights, Some(&lengths), stream)?;
                (lengths.unsort(&sequence)?, last.map(|state| lengths.unsort(state))?)
            }
        };
        if is_transposed {
            sequence = transpose(&sequence, 0, 1)?;
        }
        let last = last.map(|state| reshape(state, self.state_shape(weights.len(), batch, state.dim(2)?)))?;
        Ok((reshape(&sequence, output_dims)?, last))
    }

    fn state_shape(&self, slices: usize, batch: usize, size: usize) -> Vec<usize> {
        if self.x.rank() == 2 { vec![slices, size] } else { vec![slices, batch, size] }
    }

    /// With a batch, whether or not the input has one.
    fn first_state(&self, slices: usize, batch: usize) -> Result<CellState> {
        let Self { plan, x, state, .. } = self;
        let part = |role, given: Option<&Tensor>, size| match given {
            Some(given) => {
                plan.check_tensor(x, role, given, &self.state_shape(slices, batch, size))?;
                reshape(given, (slices, batch, size))
            }
            None => filled(0.0, (slices, batch, size), x.dtype(), x.device()),
        };
        let hidden = part("the hidden state", state.as_ref().map(|state| &state.hidden), plan.output_size())?;
        let cell_state = state.as_ref().and_then(|state| state.cell_state.as_ref());
        let cell_state = plan.cell.has_cell_state().then(|| part("the cell state", cell_state, plan.hidden_size));
        Ok(CellState { hidden, cell_state: cell_state.transpose()? })
    }

    /// `None` if no sequence is padded.
    fn checked_lengths(&self, longest: usize, batch: usize) -> Result<Option<Lengths>> {
        let Some(lengths) = self.lengths else { return Ok(None) };
        let refuse = |cause| Err(unfit(self.plan.cell.name(), self.x, cause));
        if lengths.len() != batch {
            let batch_first = self.plan.batch_first;
            return refuse(format!(
                "its batch of {batch} has {} lengths (batch_first is {batch_first})",
                lengths.len()
            ));
        }
        if let Some(length) = lengths.iter().find(|length| !(1..=longest).contains(length)) {
            return refuse(format!("a length is {length}, and must be from 1 to {longest}"));
        }
        Ok(lengths.iter().any(|&length| length < longest).then(|| Lengths::new(lengths)))
    }

    fn through_layers(
        &self,
        mut sequence: Tensor,
        first: &CellState,
        weights: &[RecurrentWeights],
        lengths: Option<&Lengths>,
        stream: Option<&Stream>,
    ) -> Result<(Tensor, CellState)> {
        let plan = &self.plan;
        let mut lasts = Vec::new();
        for (layer, directions) in weights.chunks(plan.directions()).enumerate() {
            if layer > 0
                && let Some(stream) = stream
                && let Some(dropout) = DropoutOptions::default().p(plan.dropout).call(true, stream)
            {
                sequence = dropout.apply(&sequence)?;
            }
            let mut outputs = Vec::new();
            for (direction, weights) in directions.iter().enumerate() {
                let first = &first.map(|state| reshape(&narrow(state, 0, lasts.len(), 1)?, &state.dims()[1..]))?;
                let call = Recurrence { cell: plan.cell, weights, x: &sequence, first, is_reversed: direction == 1 };
                let (output, last) = lengths.map_or_else(|| call.run(), |lengths| lengths.run(call))?;
                outputs.push(output);
                lasts.push(last);
            }
            sequence = if plan.bidirectional { cat(&outputs, 2)? } else { outputs.remove(0) };
        }
        let hiddens = Vec::from_iter(lasts.iter().map(|last| &last.hidden));
        let cell_states = Vec::from_iter(lasts.iter().flat_map(|last| &last.cell_state));
        let cell_state = plan.cell.has_cell_state().then(|| stack(&cell_states, 0)).transpose()?;
        Ok((sequence, CellState { hidden: stack(&hiddens, 0)?, cell_state }))
    }
}
