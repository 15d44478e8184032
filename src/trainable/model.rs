//! The [`Trainable`].

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::path::Path;
use std::sync::Arc;

use candle_core::{DType, Device, Result};
use candle_nn::VarBuilder;

use super::weights::Weights;
use crate::checkpoint::{LoadOptions, LoadReport};
use crate::random::Generator;
use crate::tree::{Layer, short_name};

/// The weights of any model that is built through a `VarBuilder`, as a [`Layer`]. So they can be loaded strictly,
/// frozen by name, cast, given [LoRA](crate::lora) adapters, optimised in groups and saved in a run.
///
/// It keeps the model's constructor, and [`instance`](Self::instance) runs that on the weights as they are now. So
/// the constructor must draw no random numbers of its own.
///
/// ```
/// use candle_core::{DType, Device, Module, Tensor};
/// use candle_layers::lora::{self, LoraOptions};
/// use candle_layers::{Generator, Layer, Trainable, nn};
///
/// let mut generator = Generator::new(0);
/// let mut model = Trainable::new(DType::F32, &Device::Cpu, &mut generator, |vb| {
///     let hidden = nn::seq().add(nn::linear(4, 8, vb.pp("up"))?).add(nn::Activation::Silu);
///     Ok(hidden.add(nn::linear(8, 2, vb.pp("down"))?))
/// })?;
/// lora::attach(&mut model, &LoraOptions::new(["up"]), &mut generator)?;
///
/// let y = model.instance()?.forward(&Tensor::ones((1, 4), DType::F32, &Device::Cpu)?)?;
/// assert_eq!(candle_layers::autograd::backward(&y)?.get_ids().count(), 2);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub struct Trainable<M> {
    weights: Weights,
    constructor: Arc<dyn Fn(VarBuilder<'static>) -> Result<M> + Send + Sync>,
}

impl<M: 'static> Trainable<M> {
    /// New weights, each drawn from `generator` as the model asks. One for which it gives no `Init` is zeros.
    ///
    /// `running_mean`, `running_var` and all that isn't a float are buffers, and the rest are parameters.
    pub fn new(
        dtype: DType,
        device: &Device,
        generator: &mut Generator,
        constructor: impl Fn(VarBuilder<'static>) -> Result<M> + Send + Sync + 'static,
    ) -> Result<Self> {
        let weights = Weights::new(dtype, device, generator, &mut |vb| constructor(vb).map(drop))?;
        Ok(Self { weights, constructor: Arc::new(constructor) })
    }

    /// The weights of a checkpoint, loaded as by [`Layer::load_from`]. What the `options` let it lack is drawn.
    ///
    /// The constructor sees which tensors the checkpoint has, as it does through candle-nn's own builders.
    pub fn open(
        path: impl AsRef<Path>,
        options: &LoadOptions,
        dtype: DType,
        device: &Device,
        generator: &mut Generator,
        constructor: impl Fn(VarBuilder<'static>) -> Result<M> + Send + Sync + 'static,
    ) -> Result<(Self, LoadReport)> {
        let (weights, report) =
            Weights::open(path.as_ref(), options, dtype, device, generator, &mut |vb| constructor(vb).map(drop))?;
        Ok((Self { weights, constructor: Arc::new(constructor) }, report))
    }

    /// The model, around these very weights and their adapters. No weight is copied.
    ///
    /// Take a new one for each batch. Its caches are then empty, and whatever its constructor computes from
    /// the weights is up to date.
    pub fn instance(&self) -> Result<Instance<'_, M>> {
        let mut model = None;
        self.weights.supply(&mut |vb| (self.constructor)(vb).map(|made| model = Some(made)))?;
        Ok(Instance { model: model.expect("the constructor succeeded"), weights: PhantomData })
    }
}

impl<M> Clone for Trainable<M> {
    fn clone(&self) -> Self {
        Self { weights: self.weights.clone(), constructor: self.constructor.clone() }
    }
}

impl<M: 'static> Layer for Trainable<M> {
    fn name(&self) -> String {
        short_name(std::any::type_name::<M>())
    }

    fn wrapped(&self) -> Option<&dyn Layer> {
        Some(&self.weights)
    }

    fn wrapped_mut(&mut self) -> Option<&mut dyn Layer> {
        Some(&mut self.weights)
    }
}

impl<M: 'static> fmt::Display for Trainable<M> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        (self as &dyn Layer).fmt(f)
    }
}

impl<M: 'static> fmt::Debug for Trainable<M> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// A model from [`Trainable::instance`]. It borrows the `Trainable`, since it would not follow a later load, freeze or
/// change of adapters.
#[derive(Clone, Debug)]
pub struct Instance<'a, M> {
    model: M,
    weights: PhantomData<&'a ()>,
}

impl<M> Instance<'_, M> {
    /// The model alone, to keep once the weights are final.
    pub fn into_inner(self) -> M {
        self.model
    }
}

impl<M> Deref for Instance<'_, M> {
    type Target = M;

    fn deref(&self) -> &M {
        &self.model
    }
}

impl<M> DerefMut for Instance<'_, M> {
    fn deref_mut(&mut self) -> &mut M {
        &mut self.model
    }
}
