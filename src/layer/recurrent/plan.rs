//! What the options of a recurrent layer say about its tensors.

use candle_core::{Result, Tensor, bail};

use crate::config::{Checked, require};
use crate::layer::outline::{Dims, Fitted, expect_channels};
use crate::ops::{Cell, RecurrentWeights};
use crate::tensor::{check_float, check_same_device, check_same_dtype, saturating_product};

const MAX_LAYERS: usize = 1024;
const MAX_LENGTH: usize = 1 << 22;

/// An LSTM's options, of which the others have a part.
#[derive(Clone, Copy)]
pub struct Plan {
    pub cell: &'static dyn Cell,
    pub input_size: usize,
    pub hidden_size: usize,
    pub num_layers: usize,
    pub bias: bool,
    pub batch_first: bool,
    pub dropout: f64,
    pub bidirectional: bool,
    pub proj_size: usize,
    /// Whether the names of the parameters lack the number of their layer.
    pub is_cell: bool,
}

pub fn check_options(input_size: usize, hidden_size: usize, num_layers: usize, dropout: f64) -> Checked {
    require!(input_size > 0, input_size, "at least 1");
    require!(hidden_size > 0, hidden_size, "at least 1");
    require!((1..=MAX_LAYERS).contains(&num_layers), num_layers, "from 1 to {MAX_LAYERS}");
    require!((0.0..=1.0).contains(&dropout), dropout, "from 0 to 1");
    Ok(())
}

impl Plan {
    pub fn directions(&self) -> usize {
        1 + usize::from(self.bidirectional)
    }

    /// The size of one direction's hidden state.
    pub fn output_size(&self) -> usize {
        if self.proj_size > 0 { self.proj_size } else { self.hidden_size }
    }

    /// Each parameter's name and shape, in the order in which PyTorch lists and draws them.
    pub fn parameters(&self) -> Vec<(String, Vec<usize>)> {
        let gates = self.hidden_size.saturating_mul(self.cell.gate_count());
        let mut all = Vec::new();
        for layer in 0..self.num_layers {
            let inputs =
                if layer == 0 { self.input_size } else { self.output_size().saturating_mul(self.directions()) };
            let mut kinds = vec![("weight_ih", vec![gates, inputs]), ("weight_hh", vec![gates, self.output_size()])];
            if self.bias {
                kinds.extend([("bias_ih", vec![gates]), ("bias_hh", vec![gates])]);
            }
            if self.proj_size > 0 {
                kinds.push(("weight_hr", vec![self.proj_size, self.hidden_size]));
            }
            let number = if self.is_cell { String::new() } else { format!("_l{layer}") };
            for suffix in &["", "_reverse"][..self.directions()] {
                all.extend(kinds.iter().map(|(kind, shape)| (format!("{kind}{number}{suffix}"), shape.clone())));
            }
        }
        all
    }

    /// Checks `parameters`, and deals them out to each direction of each layer.
    pub fn weights(&self, x: &Tensor, parameters: &[Tensor]) -> Result<Vec<RecurrentWeights>> {
        let name = self.cell.name();
        let wanted = self.parameters();
        if parameters.len() != wanted.len() {
            bail!("{name}: the options call for {} parameters, but there are {}", wanted.len(), parameters.len())
        }
        check_float(name, x.dtype())?;
        for (parameter, (path, shape)) in parameters.iter().zip(&wanted) {
            self.check_tensor(x, path, parameter, shape)?;
        }
        let of_one = |own: &[Tensor]| RecurrentWeights {
            input: own[0].clone(),
            hidden: own[1].clone(),
            biases: self.bias.then(|| [own[2].clone(), own[3].clone()]),
            projection: own.last().filter(|_| self.proj_size > 0).cloned(),
        };
        let per_direction = parameters.len() / (self.num_layers * self.directions());
        Ok(parameters.chunks(per_direction).map(of_one).collect())
    }

    pub fn check_tensor(&self, x: &Tensor, role: &str, tensor: &Tensor, shape: &[usize]) -> Result<()> {
        let name = self.cell.name();
        if tensor.dims() != shape {
            bail!(
                "{name}: {role} has shape {:?}, but an input of shape {:?} calls for {shape:?}",
                tensor.dims(),
                x.dims()
            )
        }
        check_same_dtype(name, ("input", x), (role, tensor))?;
        check_same_device(name, ("input", x), (role, tensor))
    }

    pub fn stored_elements(&self) -> usize {
        let of_first = |num_layers| {
            let shapes = Self { num_layers, ..*self }.parameters().into_iter().map(|(_, shape)| shape);
            shapes.map(saturating_product).fold(0, usize::saturating_add)
        };
        // All layers after the first are alike.
        let of_each_later = of_first(2) - of_first(1);
        of_first(1).saturating_add(of_each_later.saturating_mul(self.num_layers.saturating_sub(1)))
    }

    /// For an input of two or three dimensions.
    pub fn output_dims(&self, mut dims: Dims) -> Fitted<Dims> {
        let last = dims.len() - 1;
        expect_channels(&mut dims[last], "input_size", self.input_size)?;
        let has_batch = dims.len() == 3;
        let length = if self.batch_first && has_batch { dims[1] } else { dims[0] };
        if length.is_some_and(|length| !(1..=MAX_LENGTH).contains(&length)) {
            return Err(format!("the sequence must have from 1 to {MAX_LENGTH} steps"));
        }
        dims[last] = Some(self.output_size().saturating_mul(self.directions()));
        Ok(dims)
    }
}
