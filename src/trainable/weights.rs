//! The part of a `Trainable` that is not compiled again for each model.

use std::collections::{HashMap, HashSet};
use std::path::Path;

use candle_core::{DType, Device, Result, Tensor, bail};
use candle_nn::VarBuilder;

use super::discovery::{Constructor, Discovery, Offer, Request};
use super::module::Module;
use super::supply::{Stored, Supply};
use crate::checkpoint::{LoadOptions, LoadReport, LoadRule, Matching, Source};
use crate::config::listing;
use crate::layer::Linear;
use crate::model::build_for;
use crate::nn::construction::Construction;
use crate::random::{Generator, Stream};
use crate::tensor::check_float;
use crate::tree::{Kind, Layer, quantized_weights, tensors};

#[derive(Clone)]
pub struct Weights {
    root: Module,
    stored: Stored,
    dtype: DType,
    device: Device,
    /// The path of a tensor that had that dtype and device. It shows what a cast or a move has made of them.
    typical: Option<String>,
    /// The paths of the tensors that the checkpoint lacked.
    drawn: HashSet<String>,
    stream: Stream,
    borrows_statistics: bool,
}

impl Weights {
    pub fn new(dtype: DType, device: &Device, generator: &mut Generator, constructor: Constructor) -> Result<Self> {
        let stored = Stored::default();
        let discovery = Discovery::new(&stored, Offer::Anything, generator);
        Self::discovered(&discovery, stored, dtype, device, generator, constructor)
    }

    pub fn open(
        path: &Path,
        options: &LoadOptions,
        dtype: DType,
        device: &Device,
        generator: &mut Generator,
        constructor: Constructor,
    ) -> Result<(Self, LoadReport)> {
        let source = Source::open(path)?;
        let stored = Stored::new(Matching::shapes(&source, options)?);
        let mut offer = Offer::StoredAnd(Vec::new());
        loop {
            let discovery = Discovery::new(&stored, offer.clone(), generator);
            let mut wanted = None;
            let opened = generator.rewind_on_error(|generator| {
                let build = || {
                    Self::discovered(&discovery, stored.clone(), dtype, device, generator, constructor)
                        .inspect_err(|_| wanted = discovery.last_refused())
                };
                let (weights, report) = build_for(&source, options, build)?;
                Ok((weights.after_load(&report)?, report))
            });
            // It gets what it can't do without. The load then says whether the checkpoint may lack that.
            let Some(path) = wanted else { return opened };
            offer = offer.widened(&path);
        }
    }

    fn discovered(
        discovery: &Discovery,
        stored: Stored,
        dtype: DType,
        device: &Device,
        generator: &mut Generator,
        constructor: Constructor,
    ) -> Result<Self> {
        check_float("Trainable", dtype)?;
        let requests;
        (requests, *generator) = discovery.run(dtype, device, constructor)?;
        let is_typical =
            |Request { tensor, .. }: &&Request| tensor.dtype() == dtype && tensor.device().same_device(device);
        Ok(Self {
            typical: requests.iter().find(is_typical).map(|request| request.path.clone()),
            root: Module::new(requests),
            stored,
            dtype,
            device: device.clone(),
            drawn: HashSet::new(),
            stream: generator.stream(),
            borrows_statistics: false,
        })
    }

    fn after_load(mut self, report: &LoadReport) -> Result<Self> {
        // That rule excuses a buffer that a model computes, such as `inv_freq`. One that it asks for, it doesn't.
        let preset = report.rules.iter().find(|rule| rule.rule == LoadRule::Transformers);
        if let Some(preset) = preset.filter(|preset| !preset.excused.is_empty()) {
            bail!("the model asks for {}, which the checkpoint lacks", listing(&preset.excused))
        }
        let excused = report.rules.iter().flat_map(|rule| &rule.excused);
        self.drawn = excused.chain(&report.missing).chain(&report.mismatched).cloned().collect();
        Ok(self)
    }

    /// Runs `constructor` on the tensors and the adapters of the tree.
    pub fn supply(&self, constructor: Constructor) -> Result<()> {
        if let Some((path, _)) = quantized_weights(self).first() {
            bail!("{path} is quantised, but a Trainable's model takes its weights as floats; call `quant::dequantize`")
        }
        let tensors = HashMap::from_iter(tensors(self, Kind::Any));
        let typical = self.typical.as_ref().and_then(|path| tensors.get(path));
        let dtype = typical.map_or(self.dtype, Tensor::dtype);
        let device = typical.map_or(&self.device, Tensor::device).clone();
        let builder = VarBuilder::from_backend(Box::new(Supply::new(tensors, self.stored.clone())), dtype, device);

        let adapted = self.adapted();
        let construction = Construction {
            adapted: adapted.iter().map(|&(_, linear)| (linear.weight().id(), linear.clone())).collect(),
            stream: self.stream.clone(),
            borrows_statistics: self.borrows_statistics,
            ..Construction::default()
        };
        let (result, construction) = construction.run(|| constructor(builder));
        result?;
        self.check_adapters(&adapted, &construction)
    }

    fn adapted(&self) -> Vec<(String, &Linear)> {
        let linears = self.named_modules().into_iter().filter_map(|(path, layer)| Some((path, layer.downcast_ref()?)));
        linears.filter(|(_, linear): &(_, &Linear)| linear.active_adapter().is_some()).collect()
    }

    /// Refuses a model that would compute something else than PEFT does with the same adapters.
    fn check_adapters(&self, adapted: &[(String, &Linear)], construction: &Construction) -> Result<()> {
        let is_linear = |weight: &Tensor| construction.linear_weights.contains(&weight.id());
        if let Some((path, _)) = adapted.iter().find(|(_, linear)| !is_linear(linear.weight())) {
            bail!("lora: the adapter of {path} would have no effect, since the model casts or moves that weight")
        }
        let Some(adapter) = adapted.iter().find_map(|(_, linear)| linear.active_adapter()) else { return Ok(()) };
        let is_tied = |weight: &Tensor| is_linear(weight) && construction.embedding_weights.contains(&weight.id());
        for (path, weight) in self.named_parameters() {
            if is_tied(&weight) && adapter.origin.copied_tensors.contains(&path) {
                bail!("lora: {path} can't be among the modules_to_save, since the model ties its head to it")
            }
            if self.drawn.contains(&path) && !adapter.origin.extra_tensors.contains(&path) {
                bail!(
                    "lora: {path} is in neither the checkpoint nor the adapter, so it would be lost; name its layer in \
                     modules_to_save"
                )
            }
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
