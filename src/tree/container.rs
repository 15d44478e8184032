//! A layer whose members are chosen at run time.

use candle_core::{Result, Tensor, Var, bail};

use super::derive::Field;
use super::display::display_as_layer;
use super::layer::{Layer, Visitor, VisitorMut};
use super::mode::{Mode, stored_mode};
use super::node::FieldKind;

/// Named layers, parameters and buffers, registered at run time. It has no forward pass of its own.
#[derive(Clone, Debug, Default)]
pub struct Container {
    tensors: Vec<(String, Tensor, FieldKind)>,
    modules: Vec<(String, Box<dyn Layer>)>,
    mode: Mode,
}

impl Container {
    /// An empty container.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a child. A name must be new, not empty, and free of dots.
    pub fn register_module(&mut self, name: &str, layer: impl Layer) -> Result<()> {
        self.modules.push((self.free_name(name)?, Box::new(layer)));
        Ok(())
    }

    /// Adds a trainable parameter and returns it. A variable keeps its identity, and any other tensor is copied.
    pub fn register_parameter(&mut self, name: &str, tensor: &Tensor) -> Result<Tensor> {
        if !tensor.dtype().is_float() {
            bail!("the parameter {name:?} has dtype {}, and only floats can be learnt", tensor.dtype().as_str())
        }
        let parameter = Var::from_tensor(tensor)?.into_inner();
        self.tensors.push((self.free_name(name)?, parameter.clone(), FieldKind::Parameter));
        Ok(parameter)
    }

    /// Adds a tensor that is saved but not learnt.
    pub fn register_buffer(&mut self, name: &str, tensor: &Tensor) -> Result<()> {
        self.tensors.push((self.free_name(name)?, tensor.clone(), FieldKind::Buffer));
        Ok(())
    }

    /// Removes a child and returns it.
    pub fn unregister_module(&mut self, name: &str) -> Result<Box<dyn Layer>> {
        match self.modules.iter().position(|(known, _)| known == name) {
            Some(index) => Ok(self.modules.remove(index).1),
            None => bail!("no module is registered as {name:?}"),
        }
    }

    /// The child of this name.
    pub fn module(&self, name: &str) -> Option<&dyn Layer> {
        self.modules.iter().find(|(known, _)| known == name).map(|(_, layer)| &**layer)
    }

    /// The child of this name, mutably.
    pub fn module_mut(&mut self, name: &str) -> Option<&mut dyn Layer> {
        self.modules.iter_mut().find(|(known, _)| known == name).map(|(_, layer)| &mut **layer)
    }

    /// The parameter or buffer of this name.
    pub fn tensor(&self, name: &str) -> Option<&Tensor> {
        self.tensors.iter().find(|(known, ..)| known == name).map(|(_, tensor, _)| tensor)
    }

    fn free_name(&self, name: &str) -> Result<String> {
        if name.is_empty() || name.contains('.') {
            bail!("the name {name:?} must not be empty or contain a dot")
        }
        if self.module(name).is_some() || self.tensor(name).is_some() {
            bail!("the name {name:?} is already registered")
        }
        Ok(name.to_owned())
    }
}

impl Layer for Container {
    stored_mode!();

    fn visit<'a>(&'a self, visitor: Visitor<'_, 'a>) {
        self.tensors.iter().for_each(|(name, tensor, kind)| tensor.show(name, *kind, visitor));
        self.modules.iter().for_each(|(name, layer)| layer.show(name, FieldKind::Parameter, visitor));
    }

    fn visit_mut(&mut self, visitor: VisitorMut) -> Result<()> {
        self.tensors.iter_mut().try_for_each(|(name, tensor, kind)| tensor.lend(name, *kind, visitor))?;
        self.modules.iter_mut().try_for_each(|(name, layer)| layer.lend(name, FieldKind::Parameter, visitor))
    }
}

display_as_layer!(Container);
