//! A low-rank update of a weight, and DoRA's lengths.

use std::sync::Arc;

use candle_core::{ModuleT, Result, Tensor};

use super::factor::Factor;
use crate::activation::Dropout;
use crate::backend::Weight;
use crate::ops::{
    Lookup, Update, add, check_linear, contiguous, div, linear, linear_by, maximum, mul, sub, t, to_dtype,
    updated_linear, updated_weight, vector_norm, widen,
};
use crate::random::Generator;
use crate::tensor::{assign, compute_dtype};
use crate::tree::{Field, FieldKind, Layer, Visitor, VisitorMut, children};

const NAME: &str = "lora";
const MAGNITUDE: &str = "lora_magnitude_vector";

/// The kind of layer that an adapter is in.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Host {
    Linear,
    /// Its weight is the transpose of a `Linear`'s: it has a column for each output.
    Embedding,
}

/// `scale · up · down`. Its members have PEFT's names in the tree.
#[derive(Clone, Debug)]
pub struct Adapter {
    pub host: Host,
    pub dropout: Option<Dropout>,
    pub down: Factor,
    pub up: Factor,
    /// With DoRA, the length that each output's weights are scaled to.
    pub magnitude: Option<Tensor>,
    pub scale: f64,
    pub origin: Arc<AdapterOrigin>,
    /// The record of the weight watches this.
    pub alive: Arc<()>,
}

/// What saving a model's adapters needs beside their weights.
#[derive(Debug, Default)]
pub struct AdapterOrigin {
    /// PEFT's config.
    pub config: serde_json::Value,
    /// The paths of the adapted layers.
    pub targets: Vec<String>,
    /// The model's other tensors that are saved with them.
    pub extra_tensors: Vec<String>,
    /// Those of them that are copies, from the `modules_to_save`.
    pub copied_tensors: Vec<String>,
}

impl Adapter {
    /// The forward pass of a `Linear`.
    pub fn linear(&self, x: &Tensor, weight: &Weight, bias: Option<&Tensor>, training: bool) -> Result<Tensor> {
        // Check first, so that a call that fails doesn't advance the dropout's random stream.
        check_linear("linear", x, weight, bias)?;
        let dropped = self.dropout.as_ref().filter(|_| training).map(|it| it.forward_t(x, true)).transpose()?;
        let input = dropped.as_ref().unwrap_or(x);
        let update = Update { input, down: &self.down.weight, up: &self.up.weight, scale: self.scale };
        let Some(stretch) = self.stretch(weight)? else { return updated_linear(x, weight, bias, update) };

        let mut y = mul(&to_dtype(&updated_linear(input, weight, None, update)?, stretch.dtype())?, &stretch)?;
        // As in PEFT, what the dropout has changed goes through the base as it is.
        let change = dropped.as_ref().map(|dropped| linear_by(&sub(x, dropped)?, weight, None)).transpose()?;
        for term in change.iter().chain(bias) {
            y = add(&y, to_dtype(term, y.dtype())?)?;
        }
        to_dtype(&y, x.dtype())
    }

    /// The forward pass of an `Embedding`.
    pub fn embedding(&self, ids: &Tensor, weight: &Weight, lookup: Lookup) -> Result<Tensor> {
        let rows = widen(NAME, &lookup.apply(ids, weight)?)?;
        let [down, up] = [&self.down, &self.up].map(|factor| to_dtype(&factor.weight, rows.dtype()));
        let coordinates = lookup.apply(ids, &Weight::Float(contiguous(&t(&down?)?)?))?;
        let mut y = add(&rows, linear(&mul(&coordinates, self.scale)?, &up?, None)?)?;
        if let Some(stretch) = self.stretch(weight)? {
            y = mul(&y, stretch)?;
        }
        to_dtype(&y, weight.dtype())
    }

    /// `values + sign · update`, untracked, for a weight's values in f32 or f64.
    pub fn added_to(&self, values: Tensor, sign: f64) -> Result<Tensor> {
        let (down, up) = (self.down.weight.detach(), self.up.weight.detach());
        match self.host {
            Host::Linear => updated_weight(&values, &down, &up, sign * self.scale),
            Host::Embedding => updated_weight(&values, &up.t()?, &down.t()?, sign * self.scale),
        }
    }

    /// The length of each output's weights with the update, untracked and in f32 or f64.
    pub fn lengths(&self, weight: &Weight) -> Result<Tensor> {
        vector_norm(&self.added_to(wide_values(weight)?, 1.0)?, 2.0, usize::from(self.host == Host::Linear))
    }

    /// With DoRA, what each output is multiplied by. As in PEFT, the lengths count as constants.
    pub fn stretch(&self, weight: &Weight) -> Result<Option<Tensor>> {
        let Some(magnitude) = &self.magnitude else { return Ok(None) };
        // A pruned output has no direction, and stays zero.
        let lengths = maximum(&self.lengths(weight)?, f64::from(f32::MIN_POSITIVE))?;
        div(&to_dtype(magnitude, lengths.dtype())?, lengths).map(Some)
    }

    /// After the weight and the factors have been drawn again.
    pub fn reset_magnitude(&self, weight: &Weight) -> Result<()> {
        self.magnitude.iter().try_for_each(|magnitude| assign(magnitude, &self.lengths(weight)?))
    }
}

/// Untracked, in f32 or f64. Codes are unpacked unrounded.
pub fn wide_values(weight: &Weight) -> Result<Tensor> {
    widen(NAME, &weight.computing_in(compute_dtype(weight.dtype())).values()?.detach())
}

impl Layer for Adapter {
    fn visit<'a>(&'a self, visitor: Visitor<'_, 'a>) {
        let kind = FieldKind::Parameter;
        if self.host == Host::Linear {
            self.dropout.visit_field("lora_dropout", kind, visitor);
            self.down.visit_field("lora_A", kind, visitor);
            self.up.visit_field("lora_B", kind, visitor);
        } else {
            self.down.weight.visit_field("lora_embedding_A", kind, visitor);
            self.up.weight.visit_field("lora_embedding_B", kind, visitor);
        }
        self.magnitude.visit_field(MAGNITUDE, kind, visitor);
    }

    fn visit_mut(&mut self, visitor: VisitorMut) -> Result<()> {
        let kind = FieldKind::Parameter;
        if self.host == Host::Linear {
            self.dropout.visit_field_mut("lora_dropout", kind, visitor)?;
            self.down.visit_field_mut("lora_A", kind, visitor)?;
            self.up.visit_field_mut("lora_B", kind, visitor)?;
        } else {
            self.down.weight.visit_field_mut("lora_embedding_A", kind, visitor)?;
            self.up.weight.visit_field_mut("lora_embedding_B", kind, visitor)?;
        }
        self.magnitude.visit_field_mut(MAGNITUDE, kind, visitor)
    }

    fn named_children_mut(&mut self) -> Vec<(String, &mut dyn Layer)> {
        if self.host == Host::Embedding {
            return Vec::new();
        }
        let Self { dropout, down, up, .. } = self;
        children(vec![("lora_dropout", dropout.as_child()), ("lora_A", down.as_child()), ("lora_B", up.as_child())])
    }

    /// A `Linear`'s factors are children, which draw themselves.
    fn reset_own(&mut self, generator: &mut Generator) -> Result<()> {
        if self.host == Host::Embedding {
            self.down.reset_own(generator)?;
            self.up.reset_own(generator)?;
        }
        Ok(())
    }
}
