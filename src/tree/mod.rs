//! The module tree: the [`Layer`] trait, and all that follows from its two traversals.
//!
//! - [`Layer`] has `visit` and `visit_mut`, which `impl_layer!` writes from a struct's [`Field`]s. [`Container`],
//!   `Box`, `Vec` and candle-nn's `VarMap` are layers too.
//! - Its other methods are in `walk` (listings), `state` (modes and resets), `rebind` (casts, moves, freezing and
//!   copies), `persist` (saving and loading), `borrow` and `print`.

mod borrow;
mod container;
mod display;
mod field;
mod impl_layer;
mod layer;
mod mode;
mod persist;
mod print;
mod rebind;
mod state;
mod var_map;
mod walk;
mod wrappers;

pub use container::Container;
pub(crate) use display::display_as_layer;
pub use field::{Field, FieldKind, children};
pub use layer::{AsLayer, Layer, Member, MemberMut, Visitor, VisitorMut};
pub(crate) use mode::{Mode, stored_mode};
pub(crate) use persist::{load_after, load_from, records_of};
pub(crate) use print::short_name;
pub(crate) use rebind::{detach, make_fillable, replace as replace_tensors, unshare};
pub(crate) use walk::{
    Kind, check_ties, has_ties, has_training_layer, holds, join, quantized_parts, quantized_weights,
    register_parameters, stored_mode_of, tensors, was_put_in_evaluation,
};
