//! The models and their steps. This file is compiled for each build of candle-transformers, with its own `nn`.

use std::collections::HashMap;

use anyhow::{Result, bail};
use candle_core::{DType, Module, Tensor};
use families::inputs::{CPU, ids_below, noise, parse};

use super::models::*;
use super::nn::{self, Optimizer, VarBuilder};
use crate::common::turns::Step;
use crate::{Task, Work, random_variables};

type Forward = Box<dyn FnMut() -> candle_core::Result<Tensor>>;

/// How many tokens a language model reads before it generates, and then how many it generates.
const PROMPT: usize = 256;
const GENERATED: usize = 32;

pub fn step(work: Work) -> Result<Step> {
    let variables = random_variables(&|vb| forward(&work, vb).map(drop))?;
    if work.task != Task::Training {
        let data = variables.data().lock().unwrap();
        let frozen = HashMap::from_iter(data.iter().map(|(name, variable)| (name.clone(), variable.detach())));
        let mut forward = forward(&work, VarBuilder::from_tensors(frozen, DType::F32, CPU))?;
        return Ok(Box::new(move || Ok(forward().map(drop)?)));
    }
    let mut forward = forward(&work, VarBuilder::from_varmap(&variables, DType::F32, CPU))?;
    // The first step makes it, so that its state counts as memory of the step, as PyTorch's does.
    let mut optimiser = None;
    Ok(Box::new(move || {
        let optimiser = match &mut optimiser {
            Some(optimiser) => optimiser,
            None => optimiser.insert(nn::AdamW::new_lr(variables.all_vars(), 1e-6)?),
        };
        let output = forward()?;
        Ok(optimiser.backward_step(&nn::loss::mse(&output, &output.zeros_like()?)?)?)
    }))
}

/// `next` takes ids, and the position of the first.
fn language_model(
    work: &Work,
    mut next: impl FnMut(&Tensor, usize) -> candle_core::Result<Tensor> + 'static,
) -> Forward {
    if work.task != Task::Generation {
        let ids = ids_below(1000, (work.batch, 128));
        return Box::new(move || next(&ids, 0));
    }
    let (prompt, token) = (ids_below(1000, (1, PROMPT)), ids_below(1000, (1, 1)));
    Box::new(move || (PROMPT..PROMPT + GENERATED).try_fold(next(&prompt, 0)?, |_, position| next(&token, position)))
}

fn forward(work: &Work, vb: VarBuilder<'static>) -> Result<Forward> {
    let config = work.config.clone();
    let ids = ids_below(1000, (work.batch, 128));
    let images = noise((work.batch, 3, 224, 224));
    Ok(match work.family.as_str() {
        "llama" => {
            let config = llama::LlamaConfig::into_config(parse(config)?, false);
            let empty = llama::Cache::new(work.task == Task::Generation, DType::F32, &config, CPU)?;
            let (model, mut cache) = (llama::Llama::load(vb, &config)?, empty.clone());
            language_model(work, move |ids, position| {
                if position == 0 {
                    cache = empty.clone();
                }
                model.forward(ids, position, &mut cache)
            })
        }
        "qwen3" => {
            let mut model = qwen3::ModelForCausalLM::new(&parse(config)?, vb)?;
            language_model(work, move |ids, position| {
                if position == 0 {
                    model.clear_kv_cache();
                }
                model.forward(ids, position)
            })
        }
        "gemma3" => {
            let mut model = gemma3::Model::new(false, &parse(config)?, vb)?;
            language_model(work, move |ids, position| {
                if position == 0 {
                    model.clear_kv_cache();
                }
                model.forward(ids, position)
            })
        }
        "bert" => {
            let model = bert::BertModel::load(vb, &parse(config)?)?;
            Box::new(move || model.forward(&ids, &ids.zeros_like()?, None))
        }
        "t5" => {
            let mut model = t5::T5ForConditionalGeneration::load(vb, &parse(config)?)?;
            Box::new(move || model.forward(&ids, &ids.narrow(1, 0, 32)?.contiguous()?))
        }
        "whisper" => {
            let mut model = whisper::model::Whisper::load(&vb, parse(config)?)?;
            let sound = noise((work.batch, 80, 1000));
            let text = ids.narrow(1, 0, 32)?.contiguous()?;
            Box::new(move || model.decoder.forward(&text, &model.encoder.forward(&sound, true)?, true))
        }
        "vit" => {
            let model = vit::Model::new(&parse(config)?, 1000, vb)?;
            Box::new(move || model.forward(&images))
        }
        "convnext" => {
            let model = convnext::convnext(&convnext::Config::atto(), 1000, vb)?;
            Box::new(move || model.forward(&images))
        }
        "resnet" => {
            let model = resnet::resnet18(1000, vb)?;
            Box::new(move || model.forward(&images))
        }
        "encodec" => {
            let model = encodec::Encoder::new(&Default::default(), vb)?;
            let sound = noise((work.batch, 1, 48_000));
            Box::new(move || model.forward(&sound))
        }
        other => bail!("there is no family {other}"),
    })
}
