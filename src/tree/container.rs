//! A layer whose members are chosen at run time.

use std::collections::BTreeMap;

use candle_core::{Result, Tensor, bail};

use super::display::display_as_layer;
use super::field::{Field, FieldKind};
use super::layer::{Layer, Visitor, VisitorMut};
use super::mode::{Mode, stored_mode};
use super::walk::register_parameters;
use crate::tensor::{parameters, variable_from};

/// Named layers, parameters and buffers, registered at run time. It has no forward pass of its own.
#[derive(Clone, Debug, Default)]
pub struct Container {
    tensors: Vec<(String, Tensor, FieldKind)>,
    modules: Vec<(String, Box<dyn Layer>)>,
    places: BTreeMap<String, Place>,
    mode: Mode,
}

/// An index into one of the two lists.
#[derive(Clone, Copy, Debug)]
enum Place {
    Tensor(usize),
    Module(usize),
}

impl Container {
    /// An empty container.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a child. A name must be new, not empty, and free of dots.
    pub fn register_module(&mut self, name: &str, layer: impl Layer) -> Result<()> {
        self.claim(name, Place::Module(self.modules.len()))?;
        register_parameters(&layer);
        self.modules.push((name.to_owned(), Box::new(layer)));
        Ok(())
    }

    /// Adds a trainable parameter and returns it. A variable keeps its identity, and any other tensor is copied.
    pub fn register_parameter(&mut self, name: &str, tensor: &Tensor) -> Result<Tensor> {
        if !tensor.dtype().is_float() {
            bail!("the parameter {name:?} has dtype {}, and only floats can be learnt", tensor.dtype().as_str())
        }
        let parameter = variable_from(tensor)?;
        self.claim(name, Place::Tensor(self.tensors.len()))?;
        parameters::register([&parameter]);
        self.tensors.push((name.to_owned(), parameter.clone(), FieldKind::Parameter));
        Ok(parameter)
    }

    /// Adds a tensor that is saved but not learnt.
    pub fn register_buffer(&mut self, name: &str, tensor: &Tensor) -> Result<()> {
        self.claim(name, Place::Tensor(self.tensors.len()))?;
        self.tensors.push((name.to_owned(), tensor.clone(), FieldKind::Buffer));
        Ok(())
    }

    /// Removes a child and returns it.
    pub fn unregister_module(&mut self, name: &str) -> Result<Box<dyn Layer>> {
        let Some(&Place::Module(index)) = self.places.get(name) else { bail!("no module is registered as {name:?}") };
        self.places.remove(name);
        for place in self.places.values_mut() {
            if let Place::Module(later) = place
                && *later > index
            {
                *later -= 1;
            }
        }
        Ok(self.modules.remove(index).1)
    }

    /// The child of this name.
    pub fn module(&self, name: &str) -> Option<&dyn Layer> {
        let &Place::Module(index) = self.places.get(name)? else { return None };
        Some(&*self.modules[index].1)
    }

    /// The child of this name, mutably. [`modules_at_mut`](Layer::modules_at_mut) gives several at once.
    pub fn module_mut(&mut self, name: &str) -> Option<&mut dyn Layer> {
        let &Place::Module(index) = self.places.get(name)? else { return None };
        Some(&mut *self.modules[index].1)
    }

    /// The parameter or buffer of this name.
    pub fn tensor(&self, name: &str) -> Option<&Tensor> {
        let &Place::Tensor(index) = self.places.get(name)? else { return None };
        Some(&self.tensors[index].1)
    }

    fn claim(&mut self, name: &str, place: Place) -> Result<()> {
        if name.is_empty() || name.contains('.') {
            bail!("the name {name:?} must not be empty or contain a dot")
        }
        if self.places.contains_key(name) {
            bail!("the name {name:?} is already registered")
        }
        self.places.insert(name.to_owned(), place);
        Ok(())
    }
}

impl Layer for Container {
    stored_mode!();

    fn visit<'a>(&'a self, visitor: Visitor<'_, 'a>) {
        self.tensors.iter().for_each(|(name, tensor, kind)| tensor.visit_field(name, *kind, visitor));
        self.modules.iter().for_each(|(name, layer)| layer.visit_field(name, FieldKind::Parameter, visitor));
    }

    fn visit_mut(&mut self, visitor: VisitorMut) -> Result<()> {
        self.tensors.iter_mut().try_for_each(|(name, tensor, kind)| tensor.visit_field_mut(name, *kind, visitor))?;
        self.modules.iter_mut().try_for_each(|(name, layer)| layer.visit_field_mut(name, FieldKind::Parameter, visitor))
    }

    fn named_children_mut(&mut self) -> Vec<(String, &mut dyn Layer)> {
        self.modules.iter_mut().map(|(name, layer)| (name.clone(), &mut **layer)).collect()
    }
}

display_as_layer!(Container);
