//! [`impl_layer!`](crate::impl_layer), and the field types that it accepts.

use candle_core::{Result, Tensor};

use super::layer::{Layer, Member, MemberMut, Visitor, VisitorMut};
use super::node::FieldKind;

/// Makes a struct, which must be `Clone`, a [`Layer`].
///
/// List the fields that belong to the tree. Each is a layer, a `Vec` of layers, a `Tensor` (a parameter, which
/// is trainable if it is a variable), or an `Option` of one of these.
/// Tensors that are saved but not learnt follow `buffers:`, and `training:` names a
/// `bool` field for [`train`](Layer::train) and [`eval`](Layer::eval) to set.
///
/// ```
/// use candle_core::Tensor;
/// use candle_layers::{Linear, SiLU, impl_layer};
///
/// #[derive(Clone)]
/// struct Block { up: Linear, act: SiLU, heads: Vec<Linear>, scale: Option<Tensor>, mask: Tensor, training: bool }
///
/// impl_layer!(Block { up, act, heads, scale }, buffers: { mask }, training: training);
/// ```
#[macro_export]
macro_rules! impl_layer {
    (
        $type:ty { $($field:ident),* $(,)? }
        $(, buffers: { $($buffer:ident),* $(,)? })? $(, training: $training:ident)? $(,)?
    ) => {
        impl $crate::Layer for $type {
            $crate::impl_layer!(@members $($field: Parameter,)* $($($buffer: Buffer,)*)?);

            $(
                fn own_mode(&self) -> ::std::option::Option<bool> {
                    ::std::option::Option::Some(self.$training)
                }

                fn set_own_mode(&mut self, training: bool) {
                    self.$training = training;
                }
            )?
        }
    };
    (@members $($field:ident: $kind:ident,)*) => {
        fn visit<'a>(&'a self, _visitor: $crate::Visitor<'_, 'a>) {
            $(
                let name = stringify!($field).trim_start_matches("r#");
                $crate::__Field::show(&self.$field, name, $crate::__FieldKind::$kind, _visitor);
            )*
        }

        fn visit_mut(&mut self, _visitor: $crate::VisitorMut) -> $crate::__Result<()> {
            $(
                let name = stringify!($field).trim_start_matches("r#");
                $crate::__Field::lend(&mut self.$field, name, $crate::__FieldKind::$kind, _visitor)?;
            )*
            ::std::result::Result::Ok(())
        }
    };
}

impl FieldKind {
    pub(crate) fn member<'a>(self, tensor: Tensor) -> Member<'a> {
        match self {
            Self::Parameter => Member::Parameter(tensor),
            Self::Buffer => Member::Buffer(tensor),
        }
    }
}

#[doc(hidden)]
#[diagnostic::on_unimplemented(
    message = "`{Self}` can't be a field of a layer",
    note = "use a `Layer` that is `Clone`, a `Vec` of them, a `Tensor` (`var.into_inner()` for a `Var`) or an `Option`"
)]
pub trait Field {
    /// Gives the field to a [`Layer::visit`].
    fn show<'a>(&'a self, name: &str, kind: FieldKind, visitor: Visitor<'_, 'a>);
    /// Gives the field to a [`Layer::visit_mut`], which may replace it.
    fn lend(&mut self, name: &str, kind: FieldKind, visitor: VisitorMut) -> Result<()>;
}

impl Field for Tensor {
    fn show<'a>(&'a self, name: &str, kind: FieldKind, visitor: Visitor<'_, 'a>) {
        visitor(name, kind.member(self.clone()));
    }

    fn lend(&mut self, name: &str, kind: FieldKind, visitor: VisitorMut) -> Result<()> {
        match kind {
            FieldKind::Parameter => visitor(name, MemberMut::Parameter(self)),
            FieldKind::Buffer => visitor(name, MemberMut::Buffer(self)),
        }
    }
}

impl<L: Layer> Field for L {
    fn show<'a>(&'a self, name: &str, _: FieldKind, visitor: Visitor<'_, 'a>) {
        visitor(name, Member::Child(self));
    }

    fn lend(&mut self, name: &str, _: FieldKind, visitor: VisitorMut) -> Result<()> {
        visitor(name, MemberMut::Child(self))
    }
}

impl<F: Field> Field for Option<F> {
    fn show<'a>(&'a self, name: &str, kind: FieldKind, visitor: Visitor<'_, 'a>) {
        if let Some(field) = self {
            field.show(name, kind, visitor);
        }
    }

    fn lend(&mut self, name: &str, kind: FieldKind, visitor: VisitorMut) -> Result<()> {
        self.as_mut().map_or(Ok(()), |field| field.lend(name, kind, visitor))
    }
}
