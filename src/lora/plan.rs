//! Adapters that are made beside a model, so that nothing changes in it until all is ready.

use std::collections::HashMap;
use std::sync::Arc;

use candle_core::{Result, Shape, Tensor, bail};

use super::options::{LoraOptions, TargetModules};
use super::peft_config;
use super::targets::{self, Target};
use crate::activation::{Dropout, DropoutOptions};
use crate::backend::Weight;
use crate::config::ends_in;
use crate::init::{Init, NormalOptions};
use crate::layer::adapter::{Adapter, AdapterOrigin, Factor, Host, Lora};
use crate::layer::{adaptable_weight, adaptable_weight_mut};
use crate::random::Generator;
use crate::tensor::{Named, check_float, compute_dtype, parameters, ties, variable_from};
use crate::tree::{Kind, Layer, MemberMut, detach, join, tensors, unshare};

pub struct Plan {
    options: LoraOptions,
    /// By the path of the layer, in the tree's order.
    adapters: Vec<(String, Adapter)>,
    /// The tensors of the layers that are trained whole. As in PEFT they are copies.
    copies: Vec<Named>,
}

impl Plan {
    pub fn new(model: &dyn Layer, options: &LoraOptions, generator: &mut Generator) -> Result<Self> {
        let modules = model.named_modules();
        let is_adapted =
            |layer: &dyn Layer| adaptable_weight(layer).is_some_and(|weight| weight.active_adapter().is_some());
        if let Some((path, _)) = modules.iter().find(|(_, layer)| is_adapted(*layer)) {
            bail!("{path} has an adapter already; call `lora::merge` or `lora::remove` first")
        }
        // Freeze a clone first, to find out whether the model can be frozen.
        detach(&mut *model.boxed())?;

        let saved_whole = targets::saved_whole(model, options);
        let adapted = targets::adapted(model, options, &saved_whole)?;
        let mut options = options.clone();
        if options.target_modules == TargetModules::AllLinear {
            options.target_modules =
                targets::matching_exactly(model, adapted.iter().map(|target| target.path.as_str()).collect());
        }

        let mut copies = Vec::new();
        for (path, layer) in modules.iter().filter(|(path, _)| saved_whole.contains(path.as_str())) {
            let mut copy = layer.boxed();
            detach(&mut *copy)?;
            unshare(&mut *copy)?;
            copy.unfreeze("")?;
            copies.extend(tensors(&*copy, Kind::Saved).into_iter().map(|(name, tensor)| (join(path, &name), tensor)));
        }
        if options.ensure_weight_tying {
            copies.extend(tied_to_embeddings(model, &copies)?);
        }
        let mut adapters = Vec::new();
        for Target { path, host, weight } in adapted {
            adapters.push((path, new_adapter(host, weight, &options, generator)?));
        }
        Ok(Self { adapters, options, copies })
    }

    /// The new tensors, by the paths that they will have.
    pub fn tensors(&self) -> Vec<Named> {
        let of_adapters = self.adapters.iter().flat_map(|(path, adapter)| named_tensors(path, adapter));
        of_adapters.chain(self.copies.iter().cloned()).collect()
    }

    /// Freezes the model and puts all in place. `overwritten` names base tensors that belong with the adapters too.
    pub fn apply(self, model: &mut dyn Layer, overwritten: Vec<String>) -> Result<()> {
        let Self { options, adapters, copies } = self;
        let copied_tensors = Vec::from_iter(copies.iter().map(|(name, _)| name.clone()));
        let origin = Arc::new(AdapterOrigin {
            config: peft_config::written(&options)?,
            targets: adapters.iter().map(|(path, _)| path.clone()).collect(),
            extra_tensors: [&copied_tensors[..], &overwritten].concat(),
            copied_tensors,
        });
        let mut adapters: HashMap<String, Adapter> = adapters.into_iter().collect();
        let copies: HashMap<String, Tensor> = copies.into_iter().collect();

        model.freeze("")?;
        model.apply(&mut |path, layer| {
            layer.visit_mut(&mut |name, member| {
                if let MemberMut::Parameter(tensor) | MemberMut::Buffer(tensor) = member
                    && let Some(copy) = copies.get(&join(path, name))
                {
                    *tensor = copy.clone();
                }
                Ok(())
            })?;
            let is_training = layer.is_training();
            let Some(weight) = adaptable_weight_mut(layer) else { return Ok(()) };
            let Some(mut adapter) = adapters.remove(path) else {
                // What was merged earlier is now a part of the base.
                return weight.set_lora(path, Lora::None);
            };
            adapter.origin = origin.clone();
            adapter.set_training(is_training);
            weight.set_lora(path, Lora::Active(Box::new(adapter)))
        })?;
        // So that an older optimiser can name them.
        for (path, parameter) in tensors(model, Kind::Parameter) {
            parameters::register_at(&path, &parameter);
        }
        Ok(())
    }
}

/// For each tensor that is tied to a copied embedding and is not copied itself, the same view of that copy.
fn tied_to_embeddings(model: &dyn Layer, copies: &[Named]) -> Result<Vec<Named>> {
    let copies: HashMap<&String, &Tensor> = copies.iter().map(|(name, copy)| (name, copy)).collect();
    let is_embedding = |name: &str| ends_in(name, "embed_tokens.weight") || ends_in(name, "lm_head.weight");
    let parameters = tensors(model, Kind::Parameter);
    let mut views = Vec::new();
    for tie in ties(&parameters) {
        let mut embeddings =
            tie.members().filter(|(name, tensor)| is_embedding(name) && tensor.layout() == tie.base().1.layout());
        let Some(copy) = embeddings.find_map(|(name, _)| copies.get(name)) else { continue };
        for member in tie.members().filter(|(name, _)| !copies.contains_key(name)) {
            views.push((member.0.clone(), tie.view_like(member, copy)?));
        }
    }
    Ok(views)
}

/// Those of the adapter of the layer at `path`.
pub fn named_tensors(path: &str, adapter: &Adapter) -> Vec<Named> {
    adapter.named_parameters().into_iter().map(|(name, tensor)| (join(path, &name), tensor)).collect()
}

fn new_adapter(host: Host, weight: &Weight, options: &LoraOptions, generator: &mut Generator) -> Result<Adapter> {
    check_float("LoRA", weight.dtype())?;
    let (rows, columns) = Shape::from(weight.dims()).dims2()?;
    let (inputs, outputs, random) = match host {
        Host::Linear => (columns, rows, Init::default_weight()),
        Host::Embedding => (rows, columns, Init::Normal(NormalOptions::default())),
    };
    let mut factor =
        |init: &Init, dims| Factor::new(init.clone(), dims, compute_dtype(weight.dtype()), weight.device(), generator);
    // PEFT draws both factors, and then one of them again. Doing the same gives its weights from the same seed.
    let (down, up) = ([options.r, inputs], [outputs, options.r]);
    factor(&random, down)?;
    factor(&random, up)?;
    let (down, up) = match host {
        Host::Linear => (factor(&random, down)?, factor(&Init::Zeros, up)?),
        Host::Embedding => (factor(&Init::Zeros, down)?, factor(&random, up)?),
    };

    let mut adapter = Adapter {
        host,
        dropout: None,
        down,
        up,
        magnitude: None,
        scale: options.scale(),
        origin: Arc::default(),
        alive: Arc::default(),
    };
    if options.lora_dropout > 0.0 && host == Host::Linear {
        adapter.dropout.insert(Dropout::new(DropoutOptions::default().p(options.lora_dropout))?).reset(generator)?;
    }
    if options.use_dora {
        adapter.magnitude = Some(variable_from(&adapter.lengths(weight)?)?);
    }
    Ok(adapter)
}
