//! The tensors that turn a `MultiheadAttention`'s inputs into heads.

use candle_core::{D, Result, Tensor};

use crate::backend::filled;
use crate::init::{Init, XavierOptions};
use crate::ops::{add, cat, linear, narrow, reshape};
use crate::random::Generator;
use crate::tree::{Field, FieldKind, Visitor, VisitorMut};

const SEPARATE_WEIGHTS: [&str; 3] = ["q_proj_weight", "k_proj_weight", "v_proj_weight"];

/// The sizes of the three inputs, and which tensors there are.
#[derive(Clone, Copy, Debug)]
pub struct ProjectionSpec {
    pub widths: [usize; 3],
    pub bias: bool,
    pub add_bias_kv: bool,
}

impl ProjectionSpec {
    /// Each tensor's name, shape and first values, in the order in which PyTorch lists and draws them.
    pub fn tensors(self) -> Vec<(&'static str, Vec<usize>, Init)> {
        let width = self.widths[0];
        let uniform = || Init::XavierUniform(XavierOptions::default());
        let normal = || Init::XavierNormal(XavierOptions::default());
        let mut tensors = if self.widths == [width; 3] {
            vec![("in_proj_weight", vec![width.saturating_mul(3), width], uniform())]
        } else {
            SEPARATE_WEIGHTS
                .into_iter()
                .zip(self.widths)
                .map(|(name, inputs)| (name, vec![width, inputs], uniform()))
                .collect()
        };
        if self.bias {
            tensors.push(("in_proj_bias", vec![width.saturating_mul(3)], Init::Zeros));
        }
        if self.add_bias_kv {
            tensors.extend(["bias_k", "bias_v"].map(|name| (name, vec![1, 1, width], normal())));
        }
        tensors
    }

    /// `make` takes a tensor's name, shape and first values.
    pub fn make(self, mut make: impl FnMut(&str, Vec<usize>, &Init) -> Result<Tensor>) -> Result<Projections> {
        let tensors = self.tensors().into_iter().map(|(name, shape, init)| Ok((name, make(name, shape, &init)?)));
        Ok(Projections { spec: self, tensors: tensors.collect::<Result<_>>()? })
    }
}

#[derive(Clone, Debug)]
pub struct Projections {
    spec: ProjectionSpec,
    tensors: Vec<(&'static str, Tensor)>,
}

impl Field for Projections {
    fn visit_field<'a>(&'a self, _: &str, kind: FieldKind, visitor: Visitor<'_, 'a>) {
        self.tensors.iter().for_each(|(name, tensor)| tensor.visit_field(name, kind, visitor));
    }

    fn visit_field_mut(&mut self, _: &str, kind: FieldKind, visitor: VisitorMut) -> Result<()> {
        self.tensors.iter_mut().try_for_each(|(name, tensor)| tensor.visit_field_mut(name, kind, visitor))
    }
}

impl Projections {
    pub fn reset(&self, generator: &mut Generator) -> Result<()> {
        let mut pairs = self.tensors.iter().zip(self.spec.tensors());
        pairs.try_for_each(|((_, tensor), (.., init))| init.fill(tensor, generator))
    }

    pub fn get(&self, key: &str) -> Option<&Tensor> {
        self.tensors.iter().find(|(name, _)| *name == key).map(|(_, tensor)| tensor)
    }

    /// The query, the key and the value, each with its last dimension split into `heads` and their size. One that has
    /// no batch gets one in front.
    pub fn apply(&self, inputs: [&Tensor; 3], heads: usize) -> Result<[Tensor; 3]> {
        let width = self.spec.widths[0];
        let split = |x: Tensor, heads_in_all| {
            let outer = if x.rank() == 3 { x.dim(0)? } else { 1 };
            reshape(&x, (outer, x.dim(D::Minus2)?, heads_in_all, width / heads))
        };
        let packed = self.get("in_proj_weight");
        let bias = self.get("in_proj_bias");
        let [query, key, value] = match packed {
            // One product serves all three.
            Some(weight) if inputs.iter().all(|input| input.id() == inputs[0].id()) => {
                let all = split(linear(inputs[0], weight, bias)?, 3 * heads)?;
                [0, 1, 2].map(|index| narrow(&all, 2, index * heads, heads))
            }
            _ => [0, 1, 2].map(|index| {
                let third = |tensor| narrow(tensor, 0, index * width, width);
                let weight = match packed {
                    Some(packed) => third(packed)?,
                    None => self.get(SEPARATE_WEIGHTS[index]).expect("they are there unless they are packed").clone(),
                };
                split(linear(inputs[index], &weight, bias.map(third).transpose()?.as_ref())?, heads)
            }),
        };
        Ok([query?, key?, value?])
    }

    /// Prepends to keys or values of shape `(batch, heads, length, size)` the learnt one called `name`, if there is
    /// one, and zeros if `add_zeros`. They go in front so that a causal mask stays a plain band.
    pub fn with_extras(&self, x: Tensor, name: &str, add_zeros: bool) -> Result<Tensor> {
        if !self.spec.add_bias_kv && !add_zeros {
            return Ok(x);
        }
        let (batch, heads, _, size) = x.dims4()?;
        let zeros = filled(0.0, (batch, heads, 1, size), x.dtype(), x.device())?;
        let mut parts = Vec::new();
        if let Some(learnt) = self.get(name) {
            parts.push(add(&zeros, &reshape(learnt, (heads, 1, size))?)?);
        }
        if add_zeros {
            parts.push(zeros);
        }
        parts.push(x);
        cat(&parts, 2)
    }
}
