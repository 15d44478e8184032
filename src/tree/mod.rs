//! The module tree: the [`Layer`] trait, and all that follows from its two traversals.

mod container;
mod derive;
mod layer;
mod mode;
mod persist;
mod print;
mod rebind;
mod var_map;
mod walk;

pub use container::Container;
pub use derive::{Field, FieldKind};
pub use layer::{AsLayer, Layer, Member, MemberMut, Visitor, VisitorMut};
pub(crate) use mode::{Mode, stored_mode};
pub(crate) use persist::load_from;
pub(crate) use print::display_as_layer;
pub(crate) use walk::{has_ties, stored_mode_of};
