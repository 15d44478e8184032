//! A layer, as the walks see it.

use candle_core::{Result, Tensor};

use super::bonds::Bonds;
use super::layer::{AsLayer, Layer, Member, MemberMut};
use super::node::{ChildVisitor, FieldKind, Node};
use crate::random::Stream;

impl Node for dyn Layer {
    fn name(&self) -> String {
        Layer::name(self)
    }

    fn own_settings(&self) -> String {
        Layer::own_settings(self)
    }

    fn own_mode(&self) -> Option<bool> {
        Layer::own_mode(self)
    }

    fn is_serializable(&self) -> bool {
        Layer::is_serializable(self)
    }

    fn config_record(&self) -> Option<String> {
        Layer::config_record(self)
    }

    fn stream(&self) -> Option<&Stream> {
        Layer::stream(self)
    }

    fn stream_mut(&mut self) -> Option<&mut Stream> {
        Layer::stream_mut(self)
    }

    fn bonds(&self) -> Option<&Bonds> {
        Layer::bonds(self)
    }

    fn unshare_hidden(&mut self) -> Result<()> {
        Layer::unshare_hidden(self)
    }

    fn boxed(&self) -> Box<Self> {
        AsLayer::boxed(self)
    }

    fn own_children(&self) -> Vec<(String, &Self)> {
        let mut children = Vec::new();
        self.visit(&mut |name, member| {
            if let Member::Child(child) = member {
                children.push((name.to_owned(), child));
            }
        });
        children
    }

    fn own_children_mut(&mut self) -> Vec<(String, &mut Self)> {
        self.named_children_mut()
    }

    fn own_tensors(&self) -> Vec<(String, Tensor, FieldKind)> {
        let mut tensors = Vec::new();
        self.visit(&mut |name, member| match member {
            Member::Parameter(tensor) => tensors.push((name.to_owned(), tensor, FieldKind::Parameter)),
            Member::Buffer(tensor) => tensors.push((name.to_owned(), tensor, FieldKind::Buffer)),
            Member::Child(_) => {}
        });
        tensors
    }

    fn visit_children_mut(&mut self, visitor: ChildVisitor<Self>) -> Result<()> {
        self.visit_mut(&mut |name, member| match member {
            MemberMut::Child(child) => visitor(name, child),
            _ => Ok(()),
        })
    }

    fn visit_tensors_mut(&mut self, visitor: &mut dyn FnMut(&mut Tensor)) -> Result<()> {
        self.visit_mut(&mut |_, member| {
            if let MemberMut::Parameter(tensor) | MemberMut::Buffer(tensor) = member {
                visitor(tensor);
            }
            Ok(())
        })
    }
}
