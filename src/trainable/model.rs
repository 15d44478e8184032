//! The [`Trainable`].

use std::collections::HashMap;
use std::fmt;
use std::path::Path;
use std::sync::Arc;

use candle_core::{DType, Device, Result, Tensor, bail};
use candle_nn::VarBuilder;

use super::discovery::{Discovery, Offer, Request};
use super::module::Module;
use super::supply::{Stored, Supply};
use crate::checkpoint::{LoadOptions, LoadReport, Source};
use crate::layer::Linear;
use crate::model::build_for;
use crate::nn::construction::Construction;
use crate::random::{Generator, Stream};
use crate::tensor::check_float;
use crate::tree::{Kind, Layer, tensors};

/// The weights of any model that is built through a `VarBuilder`, as a [`Layer`]. So they can be loaded strictly,
/// frozen by name, cast, given [LoRA](crate::lora) adapters, optimised in groups and saved in a run.
///
/// It keeps the model's constructor, and [`instance`](Self::instance) runs that on the weights as they are now.
///
/// ```
/// use candle_core::{DType, Device, Module, Tensor};
/// use candle_layers::lora::{self, LoraOptions};
/// use candle_layers::{Generator, Layer, Trainable, nn};
///
/// let mut generator = Generator::new(0);
/// let mut model = Trainable::new(DType::F32, &Device::Cpu, &mut generator, |vb| {
///     Ok(nn::seq().add(nn::linear(4, 8, vb.pp("up"))?).add(nn::Activation::Silu).add(nn::linear(8, 2, vb.pp("down"))?))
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
        let weights = Weights::new(&Stored::default(), Offer::Anything, (dtype, device), generator, &|vb| {
            constructor(vb).map(drop)
        })?;
        Ok(Self { weights, constructor: Arc::new(constructor) })
    }

    /// The weights of a checkpoint, loaded as by [`Layer::load_from`]. What the `options` let it lack is drawn.
    ///
    /// The constructor sees the checkpoint's names, as it does through candle-nn's own builders.
    pub fn open(
        path: impl AsRef<Path>,
        options: &LoadOptions,
        dtype: DType,
        device: &Device,
        generator: &mut Generator,
        constructor: impl Fn(VarBuilder<'static>) -> Result<M> + Send + Sync + 'static,
    ) -> Result<(Self, LoadReport)> {
        let source = Source::open(path.as_ref())?;
        let stored = Arc::new(source.entries.iter().map(|(name, entry)| (name.clone(), entry.dims().into())).collect());
        let (weights, report) = generator.rewind_on_error(|generator| {
            let mut discover =
                |offer| Weights::new(&stored, offer, (dtype, device), generator, &|vb| constructor(vb).map(drop));
            // A rule that renames may yet make the checkpoint fit. If not, the load names every mismatch at once.
            let build = || discover(Offer::Stored(options.clone())).or_else(|_| discover(Offer::Anything));
            build_for(&source, options, build)
        })?;
        Ok((Self { weights, constructor: Arc::new(constructor) }, report))
    }

    /// The model, around these very weights and their adapters. No weight is copied.
    ///
    /// Take a new one for each training step. Its caches are then empty, and whatever its constructor computes from
    /// the weights is up to date.
    pub fn instance(&self) -> Result<M> {
        let mut model = None;
        self.weights.supply(&mut |vb| (self.constructor)(vb).map(|made| model = Some(made)))?;
        Ok(model.expect("the constructor succeeded"))
    }
}

impl<M> Clone for Trainable<M> {
    fn clone(&self) -> Self {
        Self { weights: self.weights.clone(), constructor: self.constructor.clone() }
    }
}

impl<M: 'static> Layer for Trainable<M> {
    fn name(&self) -> String {
        crate::tree::short_name(std::any::type_name::<M>())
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

/// The part that is not compiled again for each model.
#[derive(Clone)]
struct Weights {
    root: Module,
    stored: Stored,
    dtype: DType,
    device: Device,
    /// The path of a tensor that had that dtype and device. It shows what a cast or a move has made of them.
    typical: Option<String>,
    stream: Stream,
    borrows_statistics: bool,
}

impl Weights {
    fn new(
        stored: &Stored,
        offer: Offer,
        (dtype, device): (DType, &Device),
        generator: &mut Generator,
        constructor: &dyn Fn(VarBuilder<'static>) -> Result<()>,
    ) -> Result<Self> {
        check_float("Trainable", dtype)?;
        let requests = Discovery::run(stored, offer, (dtype, device), generator, constructor)?;
        let is_typical =
            |Request { tensor, .. }: &&Request| tensor.dtype() == dtype && tensor.device().same_device(device);
        Ok(Self {
            typical: requests.iter().find(is_typical).map(|request| request.path.clone()),
            root: Module::new(requests),
            stored: stored.clone(),
            dtype,
            device: device.clone(),
            stream: generator.stream(),
            borrows_statistics: false,
        })
    }

    fn supply(&self, constructor: &mut dyn FnMut(VarBuilder<'static>) -> Result<()>) -> Result<()> {
        let tensors = HashMap::from_iter(tensors(self, Kind::Any));
        let typical = self.typical.as_ref().and_then(|path| tensors.get(path));
        let dtype = typical.map_or(self.dtype, Tensor::dtype);
        let device = typical.map_or(&self.device, Tensor::device).clone();
        let supply = Supply::new(tensors, self.stored.clone());
        let builder = VarBuilder::from_backend(Box::new(supply), dtype, device);

        let modules = self.named_modules();
        let linears = modules.iter().filter_map(|(path, layer)| Some((path, layer.downcast_ref::<Linear>()?)));
        let adapted = Vec::from_iter(linears.filter(|(_, linear)| linear.active_adapter().is_some()));
        let construction = Construction {
            adapted: adapted.iter().map(|&(_, linear)| (linear.weight().id(), linear.clone())).collect(),
            stream: self.stream.clone(),
            borrows_statistics: self.borrows_statistics,
            ..Construction::default()
        };
        let (result, construction) = construction.run(|| constructor(builder));
        result?;
        if let Some((path, _)) =
            adapted.iter().find(|(_, linear)| !construction.linear_weights.contains(&linear.weight().id()))
        {
            bail!(
                "the adapter of {path} would have no effect, since the model no longer makes a Linear of that weight as it is"
            )
        }
        Ok(())
    }
}

impl Layer for Weights {
    fn wrapped(&self) -> Option<&dyn Layer> {
        Some(&self.root)
    }

    fn wrapped_mut(&mut self) -> Option<&mut dyn Layer> {
        Some(&mut self.root)
    }

    fn stream(&self) -> Option<&Stream> {
        Some(&self.stream)
    }

    fn stream_mut(&mut self) -> Option<&mut Stream> {
        Some(&mut self.stream)
    }

    fn set_borrows_statistics(&mut self, borrows: bool) {
        self.borrows_statistics = borrows;
    }
}
