//! Adapters that are made beside a model, so that nothing changes in it until all is ready.

use std::collections::HashMap;
use std::sync::Arc;

use candle_core::{Result, Shape, Tensor, bail};

use super::options::{LoraOptions, TargetModules};
use super::{peft_config, targets};
use crate::activation::{Dropout, DropoutOptions};
use crate::config::ends_in;
use crate::init::Init;
use crate::layer::{Adapter, AdapterOrigin, Linear, LinearOptions, Lora};
use crate::random::Generator;
use crate::tensor::{Named, check_float, compute_dtype, parameters, ties};
use crate::tree::{Kind, Layer, MemberMut, detach, join, tensors, unshare};

pub struct Plan {
    options: LoraOptions,
    /// By the path of the layer, in the tree's order.
    factors: Vec<(String, Factors)>,
    /// The tensors of the layers that are trained whole. As in PEFT they are copies.
    copies: Vec<Named>,
}

struct Factors {
    down: Linear,
    up: Linear,
    dropout: Option<Dropout>,
}

impl Plan {
    pub fn new(model: &dyn Layer, options: &LoraOptions, generator: &mut Generator) -> Result<Self> {
        let modules = model.named_modules();
        let is_adapted = |layer: &dyn Layer| layer.downcast_ref().and_then(Linear::active_adapter).is_some();
        if let Some((path, _)) = modules.iter().find(|(_, layer)| is_adapted(*layer)) {
            bail!("{path} has an adapter already; call `lora::merge` or `lora::remove` first")
        }
        // Freeze a clone first, to find out whether the model can be frozen.
        detach(&mut *model.boxed())?;

        let saved_whole = targets::saved_whole(model, options);
        let adapted = targets::adapted(model, &options.target_modules, &saved_whole)?;
        let mut options = options.clone();
        if options.target_modules == TargetModules::AllLinear {
            options.target_modules =
                targets::matching_exactly(model, adapted.iter().map(|(path, _)| path.as_str()).collect());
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
        let factors = adapted.into_iter().map(|(path, layer)| Ok((path, Factors::new(layer, &options, generator)?)));
        Ok(Self { factors: factors.collect::<Result<_>>()?, options, copies })
    }

    /// The new tensors, by the paths that they will have.
    pub fn tensors(&self) -> Vec<Named> {
        let factors = self.factors.iter().flat_map(|(path, factors)| named_factors(path, &factors.down, &factors.up));
        factors.chain(self.copies.iter().cloned()).collect()
    }

    /// Freezes the model and puts all in place. `overwritten` names base tensors that belong with the adapters too.
    pub fn apply(self, model: &mut dyn Layer, overwritten: Vec<String>) -> Result<()> {
        let Self { options, factors, copies } = self;
        let copied_tensors = Vec::from_iter(copies.iter().map(|(name, _)| name.clone()));
        let origin = Arc::new(AdapterOrigin {
            config: peft_config::written(&options)?,
            targets: factors.iter().map(|(path, _)| path.clone()).collect(),
            extra_tensors: [&copied_tensors[..], &overwritten].concat(),
            copied_tensors,
        });
        let mut factors: HashMap<String, Factors> = factors.into_iter().collect();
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
            let Some(linear) = layer.downcast_mut::<Linear>() else { return Ok(()) };
            let Some(Factors { down, up, dropout }) = factors.remove(path) else {
                // What was merged earlier is now a part of the base.
                return linear.set_lora(path, Lora::None);
            };
            let mut adapter =
                Adapter { dropout, down, up, scale: options.scale(), origin: origin.clone(), alive: Arc::default() };
            adapter.set_training(linear.is_training());
            linear.set_lora(path, Lora::Active(Box::new(adapter)))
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

pub fn named_factors(path: &str, down: &Linear, up: &Linear) -> [Named; 2] {
    [(join(path, "lora_A.weight"), down.weight().clone()), (join(path, "lora_B.weight"), up.weight().clone())]
}

impl Factors {
    fn new(layer: &Linear, options: &LoraOptions, generator: &mut Generator) -> Result<Self> {
        let weight = layer.stored_weight();
        check_float("LoRA", weight.dtype())?;
        let (out_features, in_features) = Shape::from(weight.dims()).dims2()?;
        let mut build =
            |layer: LinearOptions| layer.bias(false).build(compute_dtype(weight.dtype()), weight.device(), generator);
        // PEFT initialises both factors as plain linear layers, and then again. Drawing twice gives its weights from
        // the same seed.
        let down = LinearOptions::new(in_features, options.r);
        let up = LinearOptions::new(options.r, out_features);
        build(down.clone())?;
        build(up.clone())?;
        let down = build(down)?;
        let up = build(up.init(Init::Zeros))?;

        if options.lora_dropout == 0.0 {
            return Ok(Self { down, up, dropout: None });
        }
        let mut dropout = Dropout::new(DropoutOptions::default().p(options.lora_dropout))?;
        dropout.reset(generator)?;
        Ok(Self { down, up, dropout: Some(dropout) })
    }
}
