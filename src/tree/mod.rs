//! The module tree: the [`Layer`] trait, and all that follows from its two traversals.

mod bonds;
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

pub(crate) use bonds::{Bonds, stored_bonds};
pub use container::Container;
pub(crate) use display::display_as_layer;
pub use field::{Field, FieldKind, children};
pub use layer::{AsLayer, Layer, Member, MemberMut, Visitor, VisitorMut};
pub(crate) use mode::{Mode, stored_mode};
pub(crate) use persist::{load_after, load_from, save_with};
pub(crate) use rebind::{make_fillable, unshare};
pub(crate) use walk::{Kind, has_ties, holds, join, list_tensors, stored_mode_of, tensors};
