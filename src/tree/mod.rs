//! The module tree: the [`Layer`] trait, and all that follows from its two traversals.

mod as_node;
mod bonds;
mod borrow;
mod container;
mod derive;
mod display;
mod layer;
mod mode;
mod node;
mod persist;
mod print;
mod rebind;
mod var_map;
mod walk;
mod wrappers;

pub(crate) use bonds::{Bonds, stored_bonds};
pub use container::Container;
pub use derive::{Field, children};
pub(crate) use display::display_as_layer;
pub use layer::{AsLayer, Layer, Member, MemberMut, Visitor, VisitorMut};
pub(crate) use mode::{Mode, stored_mode};
pub use node::FieldKind;
pub(crate) use persist::{load_after, load_from, save_with};
pub(crate) use rebind::{make_fillable, unshare};
pub(crate) use walk::{Kind, census, has_ties, holds, join, stored_mode_of, tensors};
