//! The tensors of a recurrent layer.

use candle_core::{DType, Device, Result, Tensor};
use candle_nn::VarBuilder;

use super::call::Call;
use super::plan::Plan;
use crate::init::{Init, UniformOptions};
use crate::layer::parameter::{parameter, stored_parameter};
use crate::ops::CellState;
use crate::random::{Generator, Stream};
use crate::tree::{Field, FieldKind, Visitor, VisitorMut};

/// The parameters, and what the dropout between the layers draws from.
#[derive(Clone, Debug)]
pub struct Stack {
    names: Vec<String>,
    tensors: Vec<Tensor>,
    pub stream: Stream,
}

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

    pub fn forward(&self, call: Call, train: bool) -> Result<(Tensor, CellState)> {
        call.run(&self.tensors, train.then_some(&self.stream))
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
