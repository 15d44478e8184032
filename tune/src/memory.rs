//! Estimates what a job needs, and refuses one that can't fit.

use anyhow::{Result, bail};
use candle_core::{DType, Device};
use candle_layers::parallel::World;
use candle_layers::quant::QuantizeOptions;
use sysinfo::{MemoryRefreshKind, RefreshKind, System};

use crate::data::PassSize;
use crate::model::Config;

const GIB: f64 = (1u64 << 30) as f64;
/// The program, its tokenizer and the products' buffers.
const PROGRAM_BYTES: f64 = 100e6;
/// The fused loss holds this many logits in f32, or those of [`FEWEST_LOGIT_ROWS`] tokens.
const LOGITS_AT_A_TIME: usize = 1 << 24;
const FEWEST_LOGIT_ROWS: usize = 128;
/// On a GPU it holds more, in the model's dtype.
const LOGITS_AT_A_TIME_ON_A_GPU: usize = 1 << 26;
/// As the lengths vary, a GPU keeps this much for each byte that is in use.
const POOLED_ON_A_GPU: f64 = 1.2;

/// The size of a model's own weights.
#[derive(Clone, Copy)]
pub struct Weights<'a> {
    pub config: &'a Config,
    pub float_elements: f64,
    /// Of the codes and their scales.
    pub packed_bytes: f64,
}

impl<'a> Weights<'a> {
    pub fn of_floats(config: &'a Config) -> Self {
        Self { config, float_elements: config.matrix_elements(), packed_bytes: 0.0 }
    }

    /// After `--quantize`, which is only for a model of floats. Each group has a scale and a bias, in a half type.
    pub fn quantized(self, options: QuantizeOptions) -> Self {
        if self.packed_bytes > 0.0 {
            return self;
        }
        let bytes_each = options.bits as f64 / 8.0 + 4.0 / options.group_size as f64;
        let fitting =
            self.config.matrices().into_iter().filter(|(length, _)| length.is_multiple_of(options.group_size));
        let elements: f64 = fitting.map(|(_, elements)| elements).sum();
        Self { float_elements: self.float_elements - elements, packed_bytes: elements * bytes_each, ..self }
    }

    /// With the program's own.
    pub fn bytes(self, dtype: DType) -> f64 {
        PROGRAM_BYTES + self.packed_bytes + self.float_elements * dtype.size_in_bytes() as f64
    }
}

/// What decides the memory that training takes.
#[derive(Clone, Copy)]
pub struct Job<'a> {
    pub weights: Weights<'a>,
    pub dtype: DType,
    pub device: &'a Device,
    /// The number of parameters that are trained.
    pub trainable: usize,
    /// The inputs of the longest sequence.
    pub length: usize,
    pub pass: PassSize,
    pub recompute: bool,
}

impl Job<'_> {
    pub fn bytes(&self) -> f64 {
        let pooled = if self.device.is_cpu() { 1.0 } else { POOLED_ON_A_GPU };
        self.weights.bytes(self.dtype) + pooled * (self.state_bytes() + self.activation_bytes())
    }

    /// For each trained parameter: a pass's gradient, and in f32 their sum, two moments and a half type's remainder.
    fn state_bytes(&self) -> f64 {
        let size = self.dtype.size_in_bytes();
        let wide_copies = if size < 4 { 4 } else { 3 };
        self.trainable as f64 * (size + wide_copies * size.max(4)) as f64
    }

    fn activation_bytes(&self) -> f64 {
        let config = self.weights.config;
        let tokens = self.pass.rows(self.length) * self.length;
        // A block saves the input and the output of each of its two norms, and the inputs of any other norms; the
        // queries, keys and values, and attention's output; and the MLP's gate, its other half and their product.
        let norms = config.hidden_size * if config.has_post_norms { 6 } else { 4 };
        let attention = (config.query_size() + config.key_size()) * if config.has_qk_norm { 3 } else { 2 };
        let block = norms + attention + 3 * config.intermediate_size;
        let blocks = config.windows.len();
        // The block whose backward pass runs also holds its gradients.
        let saved = if self.recompute { blocks * config.hidden_size + 2 * block } else { (blocks + 1) * block };
        let size = self.dtype.size_in_bytes();
        let (logits, logit_size) =
            if self.device.is_cpu() { (LOGITS_AT_A_TIME, 4) } else { (LOGITS_AT_A_TIME_ON_A_GPU, size) };
        let logit_rows = (logits / config.vocab_size).max(FEWEST_LOGIT_ROWS).min(tokens);
        tokens as f64 * (saved * size) as f64 + (logit_size * logit_rows * config.vocab_size) as f64
    }

    /// Flags that would take less, each with the job that it gives.
    fn remedies(&self) -> Vec<(String, Self)> {
        let length = self.length / 2;
        let tokens = (self.pass.rows(self.length) * self.length / 2).max(1);
        let dtype = if self.dtype.size_in_bytes() > 2 { DType::BF16 } else { self.dtype };
        // An adapter of rank 8 has about a hundredth of the parameters.
        let trainable = self.trainable.min((self.weights.config.matrix_elements() / 100.0) as usize);
        let with_adapters =
            PassSize { tokens: self.pass.tokens.min(PassSize::default_tokens(self.device, true)), ..self.pass };
        let lora = Self { trainable, pass: with_adapters, ..*self };
        let mut remedies = vec![
            ("--lora".into(), lora),
            ("--dtype bf16".into(), Self { dtype, ..*self }),
            ("--recompute".into(), Self { recompute: true, ..*self }),
            (format!("--pass-tokens {tokens}"), Self { pass: PassSize { tokens, ..self.pass }, ..*self }),
            (format!("--length {length}"), Self { length, ..*self }),
        ];
        if self.weights.packed_bytes == 0.0 {
            let weights = self.weights.quantized(QuantizeOptions::default());
            remedies.push(("--lora --quantize 4".into(), Self { weights, ..lora }));
        }
        remedies
    }
}

/// The memory that this process may use on its device.
pub struct Memory {
    bytes: f64,
}

impl Memory {
    /// `gib` overrides what the system says.
    pub fn of(device: &Device, gib: Option<f64>, world: &World) -> Result<Self> {
        let [machines] = world.sum([f64::from(world.local_rank() == 0)])?;
        let share = machines / world.size() as f64;
        let bytes = match (gib, crate::device::memory(device)?) {
            (Some(gib), _) => gib * GIB,
            // A Mac has one GPU for all its ranks.
            (None, Some(of_gpu)) if device.is_metal() => of_gpu as f64 * share,
            (None, Some(of_gpu)) => of_gpu as f64,
            (None, None) => (machine_bytes() as f64 * share).min(address_space() as f64),
        };
        Ok(Self { bytes })
    }

    pub fn check_weights(&self, weights: Weights, dtype: DType) -> Result<()> {
        let needed = weights.bytes(dtype);
        if needed > self.bytes {
            let quantized = weights.quantized(QuantizeOptions::default());
            let remedies = [("--dtype bf16", weights.bytes(DType::BF16)), ("--quantize 4", quantized.bytes(dtype))];
            let advice = match remedies.into_iter().find(|(_, bytes)| *bytes <= self.bytes) {
                Some((flag, bytes)) => format!("with {flag} it needs {}", gib(bytes)),
                None => "take a smaller model".into(),
            };
            bail!("the model needs {} of memory in {}, {}; {advice}", gib(needed), dtype.as_str(), self.what_there_is())
        }
        Ok(())
    }

    pub fn check_merge(&self, needed: f64) -> Result<()> {
        if needed > self.bytes {
            bail!("merging needs {} of memory, {}", gib(needed), self.what_there_is())
        }
        Ok(())
    }

    pub fn check_training(&self, job: &Job) -> Result<()> {
        let needed = job.bytes();
        if needed > self.bytes {
            let mut remedies = Vec::from_iter(job.remedies().into_iter().map(|(flag, job)| (flag, job.bytes())));
            remedies.retain(|(_, bytes)| *bytes < 0.97 * needed);
            remedies.sort_by(|(_, first), (_, second)| first.total_cmp(second));
            let lines = String::from_iter(remedies.iter().map(|(flag, bytes)| format!("\n  {flag}: {}", gib(*bytes))));
            let advice = if remedies.is_empty() { "Take a smaller model." } else { "Each of these alone would need:" };
            bail!("training needs about {} of memory, {}. {advice}{lines}", gib(needed), self.what_there_is())
        }
        Ok(())
    }

    fn what_there_is(&self) -> String {
        format!("but there is {} (--memory overrides that)", gib(self.bytes))
    }
}

pub fn gib(bytes: f64) -> String {
    format!("{:.2} GiB", bytes / GIB)
}

/// All of it, and not what is free now, since the system can make room.
fn machine_bytes() -> u64 {
    let system = System::new_with_specifics(RefreshKind::nothing().with_memory(MemoryRefreshKind::everything()));
    let total = system.cgroup_limits().map_or(system.total_memory(), |limits| limits.total_memory);
    if total == 0 { u64::MAX } else { total }
}

#[cfg(unix)]
fn address_space() -> u64 {
    rlimit::Resource::AS.get_soft().unwrap_or(u64::MAX)
}

#[cfg(not(unix))]
fn address_space() -> u64 {
    u64::MAX
}
