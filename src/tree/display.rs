//! `Display` and `Debug` for layers.

use std::fmt;

use super::layer::Layer;
use super::print;

/// A layer with no children prints as in PyTorch, and any other as its [`summary`](Layer::summary).
impl fmt::Display for dyn Layer {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        if self.children().is_empty() {
            write!(f, "{}({})", self.name(), self.own_settings())
        } else {
            f.write_str(&print::tree(self))
        }
    }
}

impl fmt::Debug for dyn Layer {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

macro_rules! display_as_layer {
    ($type:ty $(, const $axes:ident)?) => {
        impl$(<const $axes: usize>)? std::fmt::Display for $type {
            fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
                std::fmt::Display::fmt(self as &dyn $crate::tree::Layer, f)
            }
        }
    };
}
pub(crate) use display_as_layer;
