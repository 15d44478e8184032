//! The flags that say which model runs, and how.

use std::path::{Path, PathBuf};

use anyhow::Result;
use candle_core::{DType, Device};
use candle_layers::lora;
use candle_layers::parallel::World;
use jiff::civil::Date;

use crate::device::{self, DeviceName};
use crate::flags;
use crate::memory::Memory;
use crate::model::LanguageModel;
use crate::pretrained::{Pretrained, TEMPLATE};
use crate::tokenizer::Tokenizer;

#[derive(clap::Args)]
pub struct ModelFlags {
    /// A model's folder, or its name on the hub, such as HuggingFaceTB/SmolLM2-135M-Instruct
    model: PathBuf,
    /// f32, bf16, f16 or f64: that of the weights and the activations [default: f32 on the CPU, and on a GPU bf16
    /// for a model that is stored so]
    #[arg(long, value_parser = flags::dtype, help_heading = "Model")]
    dtype: Option<DType>,
    /// cpu, cuda or metal, with an optional :INDEX [default: the best that this build can use]
    #[arg(long, help_heading = "Model")]
    device: Option<DeviceName>,
    /// The memory that may be used [default: all of the device's]
    #[arg(long, value_parser = flags::non_negative(), value_name = "GIB", help_heading = "Model")]
    memory: Option<f64>,
    /// A chat template in Jinja, in the place of the model's own
    #[arg(long, value_name = "FILE", help_heading = "Model")]
    template: Option<PathBuf>,
    /// Use no chat template: a prompt is a text to go on from
    #[arg(long, conflicts_with = "template", help_heading = "Model")]
    raw: bool,
}

/// Everything but the weights, so that a fault in the data shows before those are fetched.
pub struct Setup {
    pub base: Pretrained,
    pub tokenizer: Tokenizer,
    pub device: Device,
    pub memory: Memory,
    dtype: Option<DType>,
}

impl ModelFlags {
    /// An `adapter` brings the template that it was trained with.
    pub fn open(&self, adapter: Option<&Path>, today: Date, world: &World) -> Result<Setup> {
        let device = device::open(self.device, world.local_rank())?;
        let memory = Memory::of(&device, self.memory, world)?;
        let template = self.template.clone().or_else(|| template_of(adapter?));
        if world.size() > 1 {
            // The others then find it in the cache.
            world.on_rank_0(|| Pretrained::open(&self.model, None)?.stored_dtype())?;
        }
        let base = Pretrained::open(&self.model, template)?;
        let tokenizer = Tokenizer::load(&base, self.raw, today)?;
        Ok(Setup { base, tokenizer, device, memory, dtype: self.dtype })
    }
}

impl Setup {
    pub fn dtype(&self) -> Result<DType> {
        Ok(match self.dtype {
            Some(dtype) => dtype,
            None if !self.device.is_cpu() && self.base.stored_dtype()? == DType::BF16 => DType::BF16,
            None => DType::F32,
        })
    }

    pub fn load(&self, adapter: Option<&Path>) -> Result<LanguageModel> {
        let dtype = self.dtype()?;
        self.memory.check_weights(&self.base.config, dtype)?;
        let mut model = self.base.load(dtype, &self.device)?;
        if let Some(folder) = adapter {
            lora::load(&mut model, folder)?;
        }
        Ok(model)
    }
}

pub fn template_of(adapter: &Path) -> Option<PathBuf> {
    Some(adapter.join(TEMPLATE)).filter(|path| path.exists())
}

pub fn today() -> Date {
    jiff::Zoned::now().date()
}
