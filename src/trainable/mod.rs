//! Any model that is built through a `VarBuilder`, as a layer.
//!
//! Such a model hides its tensors, so [`Trainable`] keeps them in a tree of its own, and builds the model around them.
//! `discovery` runs the constructor once, to learn what it asks for. `module` arranges that as a tree, and `supply`
//! hands the tree's tensors to each later run. `weights` joins the three.

mod discovery;
mod model;
mod module;
mod supply;
mod weights;

pub use model::{Instance, Trainable};
