//! Boxes and vectors of layers, as layers.

use candle_core::Result;

use super::layer::{Layer, Member, MemberMut, Visitor, VisitorMut};

impl Clone for Box<dyn Layer> {
    fn clone(&self) -> Self {
        (**self).boxed()
    }
}

impl<L: Layer + ?Sized> Layer for Box<L>
where
    Self: Clone,
{
    fn wrapped(&self) -> Option<&dyn Layer> {
        Some((**self).as_layer())
    }

    fn wrapped_mut(&mut self) -> Option<&mut dyn Layer> {
        Some((**self).as_layer_mut())
    }
}

/// A `ModuleList`: the children are named by their positions.
impl<L: Layer + Clone> Layer for Vec<L> {
    fn name(&self) -> String {
        "ModuleList".into()
    }

    fn visit<'a>(&'a self, visitor: Visitor<'_, 'a>) {
        self.iter().enumerate().for_each(|(index, layer)| visitor(&index.to_string(), Member::Child(layer)));
    }

    fn visit_mut(&mut self, visitor: VisitorMut) -> Result<()> {
        self.iter_mut().enumerate().try_for_each(|(index, layer)| visitor(&index.to_string(), MemberMut::Child(layer)))
    }

    fn named_children_mut(&mut self) -> Vec<(String, &mut dyn Layer)> {
        self.iter_mut().enumerate().map(|(index, layer)| (index.to_string(), layer as &mut dyn Layer)).collect()
    }
}
