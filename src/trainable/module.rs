//! A model's tensors, as the tree that their paths describe.

use std::collections::HashMap;

use candle_core::{Result, Tensor};

use super::discovery::Request;
use crate::init::Init;
use crate::layer::Linear;
use crate::random::Generator;
use crate::tree::{Field, FieldKind, Layer, Mode, Visitor, VisitorMut, stored_mode};

/// All that lies under one path.
#[derive(Clone, Default)]
pub struct Module {
    tensors: Vec<OwnTensor>,
    children: Vec<(String, Box<dyn Layer>)>,
    mode: Mode,
}

#[derive(Clone)]
struct OwnTensor {
    name: String,
    tensor: Tensor,
    kind: FieldKind,
    init: Init,
}

impl Module {
    /// The paths count from here.
    pub fn new(requests: Vec<Request>) -> Self {
        let mut tensors = Vec::new();
        let mut groups: Vec<(String, Vec<Request>)> = Vec::new();
        let mut indexes = HashMap::new();
        for request in requests {
            let Some((child, rest)) = request.path.split_once('.').filter(|(child, _)| !child.is_empty()) else {
                let Request { path: name, tensor, init, .. } = request;
                let kind = if tensor.dtype().is_float() { FieldKind::by_name(&name) } else { FieldKind::Buffer };
                tensors.push(OwnTensor { name, tensor, kind, init });
                continue;
            };
            let index = *indexes.entry(child.to_owned()).or_insert_with(|| {
                groups.push((child.to_owned(), Vec::new()));
                groups.len() - 1
            });
            groups[index].1.push(Request { path: rest.to_owned(), ..request });
        }
        let children = groups.into_iter().map(|(name, requests)| (name, layer_of(requests))).collect();
        Self { tensors, children, mode: Mode::default() }
    }
}

/// A real `Linear` where the model has one, so that it can take an adapter.
fn layer_of(requests: Vec<Request>) -> Box<dyn Layer> {
    let find = |name: &str| requests.iter().find(|request| request.path == name);
    let bias = find("bias");
    if let Some(weight) = find("weight").filter(|weight| weight.is_linear_weight)
        && let &[outputs, _] = weight.tensor.dims()
        && bias.is_none_or(|bias| bias.tensor.dims() == [outputs])
        && requests.len() == 1 + usize::from(bias.is_some())
    {
        let linear = Linear::new(weight.tensor.clone(), bias.map(|bias| bias.tensor.clone()));
        return Box::new(linear.drawn_by(weight.init.clone(), bias.map(|bias| bias.init.clone())));
    }
    Box::new(Module::new(requests))
}

impl Layer for Module {
    stored_mode!();

    fn own_settings(&self) -> String {
        Vec::from_iter(self.tensors.iter().map(|own| format!("{}={:?}", own.name, own.tensor.dims()))).join(", ")
    }

    fn visit<'a>(&'a self, visitor: Visitor<'_, 'a>) {
        self.tensors.iter().for_each(|own| own.tensor.visit_field(&own.name, own.kind, visitor));
        self.children.iter().for_each(|(name, child)| child.visit_field(name, FieldKind::Parameter, visitor));
    }

    fn visit_mut(&mut self, visitor: VisitorMut) -> Result<()> {
        self.tensors.iter_mut().try_for_each(|own| own.tensor.visit_field_mut(&own.name, own.kind, visitor))?;
        self.children
            .iter_mut()
            .try_for_each(|(name, child)| child.visit_field_mut(name, FieldKind::Parameter, visitor))
    }

    fn named_children_mut(&mut self) -> Vec<(String, &mut dyn Layer)> {
        self.children.iter_mut().map(|(name, child)| (name.clone(), &mut **child)).collect()
    }

    fn reset_own(&mut self, generator: &mut Generator) -> Result<()> {
        let mut floats = self.tensors.iter().filter(|own| own.tensor.dtype().is_float());
        floats.try_for_each(|own| own.init.fill(&own.tensor, generator))
    }
}
