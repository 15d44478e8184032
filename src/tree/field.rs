//! The types that a layer's fields may have.

use candle_core::{Result, Tensor};

use super::layer::{Layer, Member, MemberMut, Visitor, VisitorMut};
use crate::backend::Weight;

/// What a tensor in a field is.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum FieldKind {
    /// A learnt tensor.
    Parameter,
    /// A tensor that is saved but not learnt.
    Buffer,
}

/// Those of some fields that are layers.
pub fn children<'a>(fields: Vec<(&str, Option<&'a mut dyn Layer>)>) -> Vec<(String, &'a mut dyn Layer)> {
    fields.into_iter().filter_map(|(name, child)| Some((name.to_owned(), child?))).collect()
}

impl FieldKind {
    /// For a tensor of which only the path is known. BatchNorm's running statistics and its count are buffers.
    pub(crate) fn by_name(path: &str) -> Self {
        match path.rsplit('.').next() {
            Some("running_mean" | "running_var" | "num_batches_tracked") => Self::Buffer,
            _ => Self::Parameter,
        }
    }

    pub(crate) fn member<'a>(self, tensor: Tensor) -> Member<'a> {
        match self {
            Self::Parameter => Member::Parameter(tensor),
            Self::Buffer => Member::Buffer(tensor),
        }
    }
}

/// A field that [`impl_layer!`](crate::impl_layer) accepts.
#[diagnostic::on_unimplemented(
    message = "`{Self}` can't be a field of a layer",
    note = "use a `Layer` that is `Clone`, a `Vec` of them, a `Tensor` (`var.into_inner()` for a `Var`) or an `Option`"
)]
pub trait Field {
    /// Gives the field to a [`Layer::visit`].
    fn visit_field<'a>(&'a self, name: &str, kind: FieldKind, visitor: Visitor<'_, 'a>);
    /// Gives the field to a [`Layer::visit_mut`], which may replace it.
    fn visit_field_mut(&mut self, name: &str, kind: FieldKind, visitor: VisitorMut) -> Result<()>;
    /// The field, if it is a layer.
    fn as_child(&mut self) -> Option<&mut dyn Layer> {
        None
    }
}

impl Field for Tensor {
    fn visit_field<'a>(&'a self, name: &str, kind: FieldKind, visitor: Visitor<'_, 'a>) {
        visitor(name, kind.member(self.clone()));
    }

    fn visit_field_mut(&mut self, name: &str, kind: FieldKind, visitor: VisitorMut) -> Result<()> {
        match kind {
            FieldKind::Parameter => visitor(name, MemberMut::Parameter(self)),
            FieldKind::Buffer => visitor(name, MemberMut::Buffer(self)),
        }
    }
}

impl Field for Weight {
    fn visit_field<'a>(&'a self, name: &str, kind: FieldKind, visitor: Visitor<'_, 'a>) {
        match self {
            Self::Float(values) => values.visit_field(name, kind, visitor),
            Self::Quantized(weight) => visitor(name, Member::Quantized(weight)),
        }
    }

    fn visit_field_mut(&mut self, name: &str, kind: FieldKind, visitor: VisitorMut) -> Result<()> {
        match self {
            Self::Float(values) => values.visit_field_mut(name, kind, visitor),
            Self::Quantized(weight) => visitor(name, MemberMut::Quantized(weight)),
        }
    }
}

impl<L: Layer> Field for L {
    fn visit_field<'a>(&'a self, name: &str, _: FieldKind, visitor: Visitor<'_, 'a>) {
        visitor(name, Member::Child(self));
    }

    fn visit_field_mut(&mut self, name: &str, _: FieldKind, visitor: VisitorMut) -> Result<()> {
        visitor(name, MemberMut::Child(self))
    }

    fn as_child(&mut self) -> Option<&mut dyn Layer> {
        Some(self)
    }
}

impl<F: Field> Field for Option<F> {
    fn visit_field<'a>(&'a self, name: &str, kind: FieldKind, visitor: Visitor<'_, 'a>) {
        if let Some(field) = self {
            field.visit_field(name, kind, visitor);
        }
    }

    fn visit_field_mut(&mut self, name: &str, kind: FieldKind, visitor: VisitorMut) -> Result<()> {
        self.as_mut().map_or(Ok(()), |field| field.visit_field_mut(name, kind, visitor))
    }

    fn as_child(&mut self) -> Option<&mut dyn Layer> {
        self.as_mut()?.as_child()
    }
}
