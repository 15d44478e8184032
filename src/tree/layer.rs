//! The [`Layer`] trait.
//!
//! Its provided methods are compiled again for every type of layer. So each is one call of a function that takes a
//! `dyn Layer`, and has no closure or iterator of its own. Those functions are `#[inline(never)]` for the same reason.

use std::any::Any;
use std::path::Path;

use candle_core::{DType, Device, Result, Tensor, Var};

use super::mode::Mode;
use super::walk::{self, Kind};
use super::{borrow, persist, print, rebind, state};
use crate::autograd::TrainFlag;
use crate::backend::QuantizedWeight;
use crate::checkpoint::{LoadOptions, LoadReport, SaveOptions};
use crate::ops::Unary;
use crate::random::{Generator, Stream};

/// Something that a layer holds directly.
#[non_exhaustive]
pub enum Member<'a> {
    /// A learnt tensor. It is trainable if it is a variable, and otherwise frozen.
    Parameter(Tensor),
    /// A tensor that is saved but not learnt.
    Buffer(Tensor),
    /// Another layer.
    Child(&'a dyn Layer),
    /// A quantised weight. Its tensors count as frozen parameters, under the names that their format gives them.
    Quantized(&'a QuantizedWeight),
}

/// A [`Member`] that can be replaced.
#[non_exhaustive]
pub enum MemberMut<'a> {
    /// A learnt tensor.
    Parameter(&'a mut Tensor),
    /// A tensor that is saved but not learnt.
    Buffer(&'a mut Tensor),
    /// Another layer.
    Child(&'a mut dyn Layer),
    /// A quantised weight.
    Quantized(&'a mut QuantizedWeight),
}

/// Takes a member's name and the member.
pub type Visitor<'v, 'a> = &'v mut dyn FnMut(&str, Member<'a>);
/// Takes a member's name and the member, and may fail.
pub type VisitorMut<'v> = &'v mut dyn FnMut(&str, MemberMut) -> Result<()>;

/// Turns a layer into a trait object. Every [`Layer`] that is `Clone` has it.
pub trait AsLayer {
    /// This layer as a trait object.
    fn as_layer(&self) -> &dyn Layer;
    /// This layer as a mutable trait object.
    fn as_layer_mut(&mut self) -> &mut dyn Layer;
    /// A clone in a box. It shares this layer's tensors.
    fn boxed(&self) -> Box<dyn Layer>;
}

impl<L: Layer + Clone> AsLayer for L {
    fn as_layer(&self) -> &dyn Layer {
        self
    }

    fn as_layer_mut(&mut self) -> &mut dyn Layer {
        self
    }

    fn boxed(&self) -> Box<dyn Layer> {
        Box::new(self.clone())
    }
}

/// A node of the module tree: what `torch::nn::Module` is in libtorch, apart from `forward`.
///
/// [`impl_layer!`](crate::impl_layer) implements it for a struct. By hand, write [`visit`](Layer::visit) and
/// [`visit_mut`](Layer::visit_mut), and the methods with `own` in their names if they apply; the rest follows.
///
/// Names are dotted paths, in PyTorch's order: a layer's own tensors, then its children's. A tensor that several
/// layers hold, whole or as views, is *tied*, and stays so. As everywhere in candle, `Clone` shares tensors; see
/// [`deep_clone`](Layer::deep_clone).
pub trait Layer: AsLayer + Any + Send + Sync {
    /// The name of the type.
    fn name(&self) -> String {
        match self.wrapped() {
            Some(inner) => inner.name(),
            None => print::short_name(std::any::type_name::<Self>()),
        }
    }

    /// The options, as they stand between the parentheses of the printout.
    fn own_settings(&self) -> String {
        match self.wrapped() {
            Some(inner) => inner.own_settings(),
            None => String::new(),
        }
    }

    /// Calls `visitor` on each direct member, in order.
    fn visit<'a>(&'a self, visitor: Visitor<'_, 'a>) {
        if let Some(inner) = self.wrapped() {
            inner.visit(visitor);
        }
    }

    /// Calls `visitor` on the same members as [`visit`](Layer::visit), and keeps what it puts in their place.
    fn visit_mut(&mut self, visitor: VisitorMut) -> Result<()> {
        match self.wrapped_mut() {
            Some(inner) => inner.visit_mut(visitor),
            None => Ok(()),
        }
    }

    /// The direct children with their names, all mutable at once. [`impl_layer!`](crate::impl_layer) writes it; a layer
    /// that is written by hand gives none unless it does so too.
    fn named_children_mut(&mut self) -> Vec<(String, &mut dyn Layer)> {
        match self.wrapped_mut() {
            Some(inner) => inner.named_children_mut(),
            None => Vec::new(),
        }
    }

    /// Whether this layer itself is in training mode, if it stores a mode.
    fn own_mode(&self) -> Option<bool> {
        self.wrapped()?.own_mode()
    }

    /// Stores the mode of this layer itself.
    fn set_own_mode(&mut self, training: bool) {
        if let Some(inner) = self.wrapped_mut() {
            inner.set_own_mode(training);
        }
    }

    /// Draws this layer's own tensors again, in place.
    fn reset_own(&mut self, generator: &mut Generator) -> Result<()> {
        match self.wrapped_mut() {
            Some(inner) => inner.reset_own(generator),
            None => Ok(()),
        }
    }

    /// Like [`reset_own`](Self::reset_own), for a layer that PyTorch draws after its children.
    #[doc(hidden)]
    fn reset_after_children(&mut self, generator: &mut Generator) -> Result<()> {
        match self.wrapped_mut() {
            Some(inner) => inner.reset_after_children(generator),
            None => Ok(()),
        }
    }

    /// Whether saving and loading a tree include this layer and its children.
    fn is_serializable(&self) -> bool {
        self.wrapped().is_none_or(Layer::is_serializable)
    }

    /// The layer inside a wrapper, such as a `Box`. The methods above forward to it.
    #[doc(hidden)]
    fn wrapped(&self) -> Option<&dyn Layer> {
        None
    }

    #[doc(hidden)]
    fn wrapped_mut(&mut self) -> Option<&mut dyn Layer> {
        None
    }

    /// The mode of one of this crate's layers, as it is stored.
    #[doc(hidden)]
    fn stored_mode(&self) -> Option<Mode> {
        self.wrapped()?.stored_mode()
    }

    #[doc(hidden)]
    fn stored_mode_mut(&mut self) -> Option<&mut Mode> {
        self.wrapped_mut()?.stored_mode_mut()
    }

    /// The random stream that the layer draws from at each call.
    #[doc(hidden)]
    fn stream(&self) -> Option<&Stream> {
        self.wrapped()?.stream()
    }

    #[doc(hidden)]
    fn stream_mut(&mut self) -> Option<&mut Stream> {
        self.wrapped_mut()?.stream_mut()
    }

    /// Copies any tensors that the layer holds outside the tree.
    #[doc(hidden)]
    fn unshare_hidden(&mut self) -> Result<()> {
        self.wrapped_mut().map_or(Ok(()), Layer::unshare_hidden)
    }

    /// The next call as an elementwise formula, if the layer is one. It counts as that call.
    #[doc(hidden)]
    fn next_call(&self, training: bool) -> Option<Unary> {
        self.wrapped()?.next_call(training)
    }

    /// Says whether the layer's running statistics are another's, which its forward pass must then leave alone.
    #[doc(hidden)]
    fn set_borrows_statistics(&mut self, borrows: bool) {
        if let Some(inner) = self.wrapped_mut() {
            inner.set_borrows_statistics(borrows);
        }
    }

    /// The JSON from which the layer can be built again.
    #[doc(hidden)]
    fn config_record(&self) -> Option<String> {
        self.wrapped()?.config_record()
    }

    /// The live parameters, frozen ones too, with their paths. A tied one appears once.
    fn named_parameters(&self) -> Vec<(String, Tensor)> {
        walk::distinct_tensors(self.as_layer(), Kind::Parameter)
    }

    /// The live parameters.
    fn parameters(&self) -> Vec<Tensor> {
        walk::unnamed(self.named_parameters())
    }

    /// The parameters that are not frozen, each once: what an optimiser takes.
    fn trainable_variables(&self) -> Vec<Var> {
        walk::trainable_variables(self.as_layer())
    }

    /// The number of elements in all parameters. A quantised weight counts as the matrix that it stands for.
    fn parameter_count(&self) -> usize {
        walk::parameter_count(self.as_layer())
    }

    /// The buffers, with their paths.
    fn named_buffers(&self) -> Vec<(String, Tensor)> {
        walk::distinct_tensors(self.as_layer(), Kind::Buffer)
    }

    /// The buffers.
    fn buffers(&self) -> Vec<Tensor> {
        walk::unnamed(self.named_buffers())
    }

    /// The direct children, with their names.
    fn named_children(&self) -> Vec<(String, &dyn Layer)> {
        walk::children(self.as_layer())
    }

    /// The direct children.
    fn children(&self) -> Vec<&dyn Layer> {
        walk::unnamed(self.named_children())
    }

    /// This layer, whose path is empty, and all below it, parents first.
    fn named_modules(&self) -> Vec<(String, &dyn Layer)> {
        walk::modules(self.as_layer())
    }

    /// This layer and all below it, parents first.
    fn modules(&self) -> Vec<&dyn Layer> {
        walk::unnamed(self.named_modules())
    }

    /// The layers at some paths, all mutable at once. None may be within another.
    ///
    /// ```
    /// # use candle_layers::{Dropout, Layer, Sequential};
    /// let mut model = Sequential::new().with(Dropout::default()).with(Sequential::new().with(Dropout::default()));
    /// let [first, inner] = model.modules_at_mut(["0", "1.0"])?;
    /// inner.eval();
    /// first.set_training(inner.is_training());
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    fn modules_at_mut<const N: usize>(&mut self, paths: [&str; N]) -> Result<[&mut dyn Layer; N]>
    where
        Self: Sized,
    {
        borrow::disjoint(self.as_layer_mut(), paths)
    }

    /// Calls `function` with the path of this layer and of each below it, parents first.
    fn apply(&mut self, function: &mut dyn FnMut(&str, &mut dyn Layer) -> Result<()>) -> Result<()> {
        walk::apply(self.as_layer_mut(), "", function)
    }

    /// Puts this layer and all below it in training mode, or in evaluation mode.
    fn set_training(&mut self, training: bool) {
        state::set_training(self.as_layer_mut(), training);
    }

    /// Puts this layer and all below it in training mode.
    fn train(&mut self) {
        self.set_training(true);
    }

    /// Puts this layer and all below it in evaluation mode.
    fn eval(&mut self) {
        self.set_training(false);
    }

    /// The mode of this layer, or of the first below it that stores one. True if none does.
    ///
    /// Within a parent's `forward_t(x, false)` it is false.
    fn is_training(&self) -> bool {
        TrainFlag::current().resolve(walk::stored_mode_of(self.as_layer()))
    }

    /// Draws again whatever the tree draws: parameters, in place, and the seeds of RReLU and Dropout.
    fn reset(&mut self, generator: &mut Generator) -> Result<()> {
        state::reset(self.as_layer_mut(), generator)
    }

    /// Casts the floating-point tensors. Those that change are new variables, so build the optimiser afterwards.
    fn to_dtype(&mut self, dtype: DType) -> Result<()> {
        rebind::to_dtype(self.as_layer_mut(), dtype)
    }

    /// Moves the tensors. Those that move are new variables, so build the optimiser afterwards.
    fn to_device(&mut self, device: &Device) -> Result<()> {
        rebind::to_device(self.as_layer_mut(), device)
    }

    /// Stops the parameter at `path`, or all below it, from getting gradients. The empty path is the whole tree.
    fn freeze(&mut self, path: &str) -> Result<()> {
        rebind::freeze(self.as_layer_mut(), path)
    }

    /// Undoes [`freeze`](Layer::freeze). Each parameter is the variable that it was, so an optimiser that holds it goes
    /// on. One that nothing has held meanwhile, or that was never trainable, is a new variable.
    fn unfreeze(&mut self, path: &str) -> Result<()> {
        rebind::unfreeze(self.as_layer_mut(), path)
    }

    /// A copy that shares nothing with this tree, and would draw the same random numbers.
    fn deep_clone(&self) -> Result<Self>
    where
        Self: Sized + Clone,
    {
        let mut copy = self.clone();
        rebind::unshare(copy.as_layer_mut())?;
        state::set_borrows_statistics(copy.as_layer_mut(), false)?;
        Ok(copy)
    }

    /// A frozen view in evaluation mode, which builds no graph. It shares the weights and the running statistics, so it
    /// follows training. It never moves those statistics itself, in any mode.
    fn inference_copy(&self) -> Result<Self>
    where
        Self: Sized + Clone,
    {
        let mut copy = self.clone();
        copy.eval();
        rebind::detach(copy.as_layer_mut())?;
        state::set_borrows_statistics(copy.as_layer_mut(), true)?;
        Ok(copy)
    }

    /// The nested printout, with parameter counts.
    fn summary(&self) -> String {
        print::tree(self.as_layer())
    }

    /// Saves parameters and buffers as safetensors, under PyTorch's names. The old file stays whole on failure.
    fn save(&self, path: impl AsRef<Path>) -> Result<()>
    where
        Self: Sized,
    {
        self.save_with(path.as_ref(), &SaveOptions::default())
    }

    /// [`save`](Layer::save), with metadata or in shards.
    fn save_to(&self, path: impl AsRef<Path>, options: &SaveOptions) -> Result<()>
    where
        Self: Sized,
    {
        self.save_with(path.as_ref(), options)
    }

    /// [`save_to`](Layer::save_to), in the form that a `dyn Layer` has too.
    fn save_with(&self, path: &Path, options: &SaveOptions) -> Result<()> {
        persist::save(self.as_layer(), path, options)
    }

    /// Loads a file, a shard index, or a folder that holds either, strictly and in place: optimisers keep working.
    /// If the checkpoint doesn't fit, nothing changes.
    fn load(&mut self, path: impl AsRef<Path>) -> Result<()>
    where
        Self: Sized,
    {
        self.load_with(path.as_ref(), &LoadOptions::default()).map(drop)
    }

    /// [`load`](Layer::load), with options and a report.
    fn load_from(&mut self, path: impl AsRef<Path>, options: &LoadOptions) -> Result<LoadReport>
    where
        Self: Sized,
    {
        self.load_with(path.as_ref(), options)
    }

    /// [`load_from`](Layer::load_from), in the form that a `dyn Layer` has too.
    fn load_with(&mut self, path: &Path, options: &LoadOptions) -> Result<LoadReport> {
        persist::load(self.as_layer_mut(), path, options)
    }
}

impl dyn Layer {
    /// This layer as an `L`, if it is one. It looks inside a box or an [`Activation`](crate::Activation).
    pub fn downcast_ref<L: Layer>(&self) -> Option<&L> {
        (self as &dyn Any).downcast_ref().or_else(|| self.wrapped()?.downcast_ref())
    }

    /// Like [`downcast_ref`](#method.downcast_ref), mutably.
    pub fn downcast_mut<L: Layer>(&mut self) -> Option<&mut L> {
        if (self as &dyn Any).is::<L>() {
            (self as &mut dyn Any).downcast_mut()
        } else {
            self.wrapped_mut()?.downcast_mut()
        }
    }
}
