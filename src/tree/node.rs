//! What a walk needs of each layer.
//!
//! `Layer`'s provided methods call the walks, so the walks are written against this trait and not against that one.

use candle_core::{Result, Tensor};

use super::bonds::Bonds;
use crate::random::Stream;

/// What a tensor in a field is.
#[doc(hidden)]
#[derive(Clone, Copy, Debug)]
pub enum FieldKind {
    Parameter,
    Buffer,
}

/// Takes a child's name and the child.
pub type ChildVisitor<'v, N> = &'v mut dyn FnMut(&str, &mut N) -> Result<()>;

/// `dyn Layer` is the one implementer. A method with a namesake in `Layer` means the same.
pub trait Node {
    fn name(&self) -> String;
    fn own_settings(&self) -> String;
    fn own_mode(&self) -> Option<bool>;
    fn is_serializable(&self) -> bool;
    fn config_record(&self) -> Option<String>;
    fn stream(&self) -> Option<&Stream>;
    fn stream_mut(&mut self) -> Option<&mut Stream>;
    fn bonds(&self) -> Option<&Bonds>;
    fn unshare_hidden(&mut self) -> Result<()>;
    fn boxed(&self) -> Box<Self>;

    fn own_children(&self) -> Vec<(String, &Self)>;
    fn own_children_mut(&mut self) -> Vec<(String, &mut Self)>;
    fn own_tensors(&self) -> Vec<(String, Tensor, FieldKind)>;
    fn visit_children_mut(&mut self, visitor: ChildVisitor<Self>) -> Result<()>;
    fn visit_tensors_mut(&mut self, visitor: &mut dyn FnMut(&mut Tensor)) -> Result<()>;
}
