//! The flags that say which model runs, and how.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use candle_core::{DType, Device};
use candle_layers::parallel::World;
use candle_layers::quant::QuantizeOptions;
use jiff::civil::Date;

use crate::console::Console;
use crate::device::{self, DeviceName};
use crate::flags::{self, QuantizeFlags};
use crate::memory::{Memory, Weights};
use crate::model::LanguageModel;
use crate::pretrained::{Folder, Pretrained, TEMPLATE};
use crate::record::Record;
use crate::tokenizer::Tokenizer;

#[derive(clap::Args)]
pub struct ModelFlags {
    /// A model's folder, or its name on the hub, such as HuggingFaceTB/SmolLM2-135M-Instruct
    model: PathBuf,
    /// f32, bf16, f16 or f64: that of the weights and the activations [default: f32 on the CPU, and on a GPU bf16
    /// for a model that is stored so]
    #[arg(long, value_parser = flags::dtype, help_heading = "Model")]
    dtype: Option<DType>,
    #[command(flatten)]
    quantize: QuantizeFlags,
    /// cpu, cuda or metal, with an optional :INDEX [default: the best that this build can use]
    #[arg(long, help_heading = "Model")]
    device: Option<DeviceName>,
    /// The memory that may be used [default: all of the device's]
    #[arg(long, value_parser = flags::non_negative(), value_name = "GIB", help_heading = "Model")]
    pub memory: Option<f64>,
    /// A chat template in Jinja, in the place of the model's own
    #[arg(long, value_name = "FILE", help_heading = "Model")]
    template: Option<PathBuf>,
    /// Keep prompts out of the chat template: each is a text to go on from
    #[arg(long, help_heading = "Model")]
    raw: bool,
}

/// Everything but the weights, so that a fault in the data shows before those are fetched.
pub struct Setup {
    pub base: Pretrained,
    pub tokenizer: Tokenizer,
    pub device: Device,
    pub memory: Memory,
    /// How the weights are quantised as they load.
    pub quantize: Option<QuantizeOptions>,
    dtype: Option<DType>,
}

impl ModelFlags {
    /// A tuned model or `adapter` brings the template that it was trained with, and its `--raw`.
    pub fn open(&self, adapter: Option<&Path>, today: Date, world: &World, console: &Console) -> Result<Setup> {
        let device = device::open(self.device, world.local_rank(), console)?;
        let memory = Memory::of(&device, self.memory, world)?;
        let template = self.template.clone().or_else(|| template_of(adapter?));
        if world.size() > 1 {
            // One rank fetches all of it now, and the others find it in the cache.
            world.on_rank_0(|| Folder::open(&self.model)?.with_weights().map(drop))?;
        }
        let base = Pretrained::open(&self.model, template)?;
        let quantize = self.quantize.options(QuantizeOptions::default());
        ensure!(
            quantize.is_none() || !base.is_quantized(),
            "{} is quantised already; leave out --quantize, which only `merge` takes for it",
            self.model.display()
        );
        if let Some(options) = quantize {
            note_floats(&base, options, console);
        } else if let Some(trained) = adapter.map(Record::quantization).transpose()?.flatten()
            && !base.is_quantized()
        {
            console
                .note(format_args!("the adapter was trained with --quantize {}, and now runs on floats", trained.bits));
        }
        let is_raw = self.raw || Record::is_raw(adapter.unwrap_or(base.folder.path()))?;
        let tokenizer = Tokenizer::load(&base, is_raw, today)?;
        Ok(Setup { base, tokenizer, device, memory, quantize, dtype: self.dtype })
    }
}

impl Setup {
    pub fn dtype(&self) -> Result<DType> {
        let has_bf16 = device::has_bf16(&self.device)?;
        Ok(match self.dtype {
            Some(DType::BF16) if !has_bf16 => bail!("this GPU can't compute in bf16; use --dtype f16 or f32"),
            Some(dtype) => dtype,
            None if !self.device.is_cpu() && has_bf16 && self.base.stored_dtype()? == DType::BF16 => DType::BF16,
            None => DType::F32,
        })
    }

    pub fn load(&self, adapter: Option<&Path>) -> Result<LanguageModel> {
        let dtype = self.dtype()?;
        self.memory.check_weights(self.base.weights(self.quantize)?, dtype)?;
        let mut model = self.base.load(dtype, self.quantize, &self.device)?;
        if let Some(folder) = adapter {
            self.base.load_adapter(&mut model, folder)?;
        }
        Ok(model)
    }
}

/// Says so if these options leave some of the model as it is.
pub fn note_floats(base: &Pretrained, options: QuantizeOptions, console: &Console) {
    let floats = Weights::of_floats(&base.config);
    let percent = 100.0 * floats.quantized(options).float_elements / floats.float_elements;
    if percent > 0.0 {
        let size = options.group_size;
        console.note(format_args!(
            "{percent:.0}% of the weights stay floats, since groups of {size} don't fit their rows"
        ));
    }
}

pub fn template_of(adapter: &Path) -> Option<PathBuf> {
    Some(adapter.join(TEMPLATE)).filter(|path| path.exists())
}

pub fn today() -> Date {
    jiff::Zoned::now().date()
}
