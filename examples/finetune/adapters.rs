//! The flags for LoRA.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use candle_layers::Generator;
use candle_layers::lora::{self, LoraOptions, TargetModules};

use crate::common::seed_dropouts;
use crate::llama::Llama;

#[derive(clap::Args)]
#[command(next_help_heading = "LoRA", group(clap::ArgGroup::new("adapters").conflicts_with_all(["freeze", "freeze_blocks"])))]
pub struct LoraArgs {
    /// Train new LoRA adapters on a frozen model, and save them as PEFT does
    #[arg(long, group = "adapters")]
    lora: bool,
    /// Go on training the adapters in this folder, which PEFT or --lora wrote
    #[arg(long, group = "adapters")]
    adapter: Option<PathBuf>,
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

impl LoraArgs {
    /// Whether the adapters alone are saved.
    pub fn saves_adapters(&self) -> bool {
        (self.lora || self.adapter.is_some()) && !self.merge
    }

    /// Given a folder with both, `transformers` would put the adapters on the model, even one that has them merged in.
    pub fn check_output(&self, out: &Path) -> Result<()> {
        let other = out.join(if self.saves_adapters() { "model.safetensors" } else { "adapter_config.json" });
        ensure!(
            !other.exists(),
            "{} exists, and a folder holds a model or adapters; give another --out",
            other.display()
        );
        Ok(())
    }

    /// Attaches or loads adapters, if the flags ask for any. `base` is the model's folder.
    pub fn apply(&self, model: &mut Llama, base: &Path, seed: u64) -> Result<()> {
        if let Some(folder) = &self.adapter {
            lora::load(model, folder)?;
            seed_dropouts(model, &mut Generator::new(seed))?;
        } else if self.lora {
            let is_all = self.lora_targets.is_empty() || self.lora_targets == ["all-linear"];
            let targets = if is_all { TargetModules::AllLinear } else { self.lora_targets.clone().into() };
            let options = LoraOptions::new(targets)
                .r(self.lora_rank)
                .lora_alpha(self.lora_alpha)
                .lora_dropout(self.lora_dropout)
                .task_type("CAUSAL_LM")
                .base_model_name_or_path(base.to_string_lossy());
            lora::attach(model, &options, &mut Generator::new(seed))?;
        }
        // Better to learn it before the training.
        ensure!(
            !(self.merge && model.has_adapter_on_tied_head()),
            "lm_head is tied to the embedding, so its adapter can't be merged"
        );
        Ok(())
    }
}
