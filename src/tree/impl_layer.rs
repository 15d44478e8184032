//! The [`impl_layer!`](crate::impl_layer) macro.

/// Makes a struct, which must be `Clone`, a [`Layer`](crate::Layer).
///
/// List the fields that belong to the tree. Each is a layer, a `Vec` of layers, a `Tensor` (a parameter, which
/// is trainable if it is a variable), or an `Option` of one of these.
/// Tensors that are saved but not learnt follow `buffers:`, and `training:` names a
/// `bool` field for [`train`](crate::Layer::train) and [`eval`](crate::Layer::eval) to set.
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
///
/// `as` gives a field the name that checkpoints have for it. A generic struct takes the whole header of an `impl`.
///
/// ```
/// use candle_layers::{Layer, LayerNorm, impl_layer};
///
/// #[derive(Clone)]
/// struct Residual<A> { inner: A, norm: LayerNorm }
///
/// impl_layer!(impl<A: Layer + Clone> Layer for Residual<A> { inner as "self", norm as "LayerNorm" });
/// ```
///
/// A struct that is a `Module` or a `ModuleT` also gets a method `forward_t(x, train)`, which hides the trait's. Its
/// flag reaches every layer below, where candle would drop it at each `Module`.
#[macro_export]
macro_rules! impl_layer {
    (impl $($rest:tt)+) => {
        $crate::impl_layer!(@generics [] $($rest)+);
    };
    // The generics end where the trait's path begins.
    (@generics $generics:tt $(::)? $($trait:ident)::+ for $type:ty where $($rest:tt)+) => {
        $crate::impl_layer!(@bounds $generics [$($trait)::+] $type [] $($rest)+);
    };
    (@generics $generics:tt $(::)? $($trait:ident)::+ for $type:ty { $($fields:tt)* } $($rest:tt)*) => {
        $crate::impl_layer!(@bounds $generics [$($trait)::+] $type [] { $($fields)* } $($rest)*);
    };
    (@generics [$($generics:tt)*] $next:tt $($rest:tt)*) => {
        $crate::impl_layer!(@generics [$($generics)* $next] $($rest)*);
    };
    (@generics $generics:tt) => {
        compile_error!("expected `impl<..> Layer for Type<..> { field }`");
    };
    (
        @bounds [$($generics:tt)*] [$($trait:tt)+] $type:ty [$($bounds:tt)*] { $($field:ident $(as $name:literal)?),* $(,)? }
        $(, buffers: { $($buffer:ident $(as $buffer_name:literal)?),* $(,)? })? $(, training: $training:ident)? $(,)?
    ) => {
        // With `for<'_>` a bound that doesn't hold is no error. Such a struct lacks the method, and may have its own.
        impl $($generics)* $type where for<'any> Self: $crate::__private::ModuleT, $($bounds)* {
            /// The forward pass, with every layer in this mode.
            #[allow(dead_code)]
            #[inline]
            pub fn forward_t(
                &self,
                x: &$crate::__private::Tensor,
                train: bool,
            ) -> $crate::__private::Result<$crate::__private::Tensor> {
                $crate::__private::in_given_mode(self, x, train)
            }
        }

        impl $($generics)* $($trait)+ for $type where $($bounds)* {
            $crate::impl_layer!(
                @members $($field $(as $name)?: Parameter,)* $($($buffer $(as $buffer_name)?: Buffer,)*)?
            );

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
    (@bounds $generics:tt $trait:tt $type:ty [$($bounds:tt)*] $next:tt $($rest:tt)*) => {
        $crate::impl_layer!(@bounds $generics $trait $type [$($bounds)* $next] $($rest)*);
    };
    (@bounds $($unread:tt)*) => {
        compile_error!(r#"expected `Type { field, field as "name" }, buffers: { field }, training: field`"#);
    };
    (@name $field:ident) => { stringify!($field).trim_start_matches("r#") };
    (@name $field:ident $name:literal) => { $name };
    (@members $($field:ident $(as $name:literal)?: $kind:ident,)*) => {
        fn visit<'a>(&'a self, _visitor: $crate::Visitor<'_, 'a>) {
            $(
                let name = $crate::impl_layer!(@name $field $($name)?);
                $crate::__private::Field::visit_field(&self.$field, name, $crate::__private::FieldKind::$kind, _visitor);
            )*
        }

        fn visit_mut(&mut self, _visitor: $crate::VisitorMut) -> $crate::__private::Result<()> {
            $(
                let name = $crate::impl_layer!(@name $field $($name)?);
                $crate::__private::Field::visit_field_mut(&mut self.$field, name, $crate::__private::FieldKind::$kind, _visitor)?;
            )*
            ::std::result::Result::Ok(())
        }

        fn named_children_mut(&mut self) -> ::std::vec::Vec<(::std::string::String, &mut dyn $crate::Layer)> {
            $crate::__private::children(::std::vec![$(
                ($crate::impl_layer!(@name $field $($name)?), $crate::__private::Field::as_child(&mut self.$field)),
            )*])
        }
    };
    ($type:ty { $($fields:tt)* } $($rest:tt)*) => {
        $crate::impl_layer!(@bounds [] [$crate::Layer] $type [] { $($fields)* } $($rest)*);
    };
}
