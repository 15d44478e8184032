//! The module tree: the [`Layer`] trait, and all that follows from its two traversals.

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

pub use container::Container;
pub use derive::Field;
pub(crate) use display::display_as_layer;
pub use layer::{AsLayer, Layer, Member, MemberMut, Visitor, VisitorMut};
pub(crate) use mode::{Mode, stored_mode};
pub use node::FieldKind;
pub(crate) use persist::{load_from, save_with};
pub(crate) use walk::{Kind, has_ties, stored_mode_of, tensors};
