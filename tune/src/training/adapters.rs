//! The flags for LoRA.

use std::path::PathBuf;

use anyhow::Result;
use candle_layers::lora::{self, LoraOptions, TargetModules};
use candle_layers::{Dropout, Generator, Layer};
use serde::Serialize;

use crate::model::LanguageModel;
use crate::pretrained::Pretrained;

#[derive(clap::Args, Serialize)]
#[command(
    next_help_heading = "LoRA",
    group(clap::ArgGroup::new("adapters").conflicts_with_all(["freeze", "freeze_blocks"]))
)]
#[serde(rename_all = "kebab-case")]
pub struct Adapters {
    /// Train new LoRA adapters on a frozen model, and save them as PEFT does. Without this the whole model is trained
    #[arg(long, group = "adapters")]
    lora: bool,
    /// Go on training the adapters in this folder, which PEFT, mlx-lm or --lora wrote
    #[arg(long, group = "adapters", value_name = "DIR")]
    pub adapter: Option<PathBuf>,
    /// The layers to adapt, such as q_proj,v_proj [default: all of the blocks' linear layers]
    #[arg(long, requires = "lora", conflicts_with = "adapter", value_delimiter = ',')]
    lora_targets: Vec<String>,
    /// The rank of each adapter
    #[arg(long, requires = "lora", conflicts_with = "adapter", default_value_t = 8)]
    lora_rank: usize,
    /// An adapter's update is scaled by this over its rank
    #[arg(long, requires = "lora", conflicts_with = "adapter", default_value_t = 16.0)]
    lora_alpha: f64,
    /// The dropout on an adapter's input
    #[arg(long, requires = "lora", conflicts_with = "adapter", default_value_t = 0.0)]
    lora_dropout: f64,
    /// Save the whole model with the adapters merged in, and not the adapters
    #[arg(long, requires = "adapters")]
    pub merge: bool,
}

impl Adapters {
    pub fn are_trained(&self) -> bool {
        self.lora || self.adapter.is_some()
    }

    /// Attaches or loads adapters, if the flags ask for any.
    pub fn apply(&self, model: &mut LanguageModel, base: &Pretrained, seed: u64) -> Result<()> {
        let mut generator = Generator::new(seed);
        if let Some(folder) = &self.adapter {
            base.load_adapter(model, folder)?;
            model
                .apply(&mut |_, layer| layer.downcast_mut::<Dropout>().map_or(Ok(()), |it| it.reset(&mut generator)))?;
        } else if self.lora {
            let is_all = self.lora_targets.is_empty() || self.lora_targets == ["all-linear"];
            let targets = if is_all { TargetModules::AllLinear } else { self.lora_targets.clone().into() };
            let options = LoraOptions::new(targets)
                .r(self.lora_rank)
                .lora_alpha(self.lora_alpha)
                .lora_dropout(self.lora_dropout)
                .task_type("CAUSAL_LM")
                .base_model_name_or_path(base.folder.name());
            lora::attach(model, &options, &mut generator)?;
        }
        if self.merge {
            // Better to learn it before the training.
            model.check_can_merge()?;
        }
        Ok(())
    }
}
