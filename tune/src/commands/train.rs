//! `candle-tune train`.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Device};
use candle_layers::Layer;
use candle_layers::optim::Run;
use candle_layers::parallel::World;
use serde_json::Map;

use super::setup::{ModelFlags, Setup, today};
use crate::console::{Console, counted};
use crate::data::{self, Dataset, Encoder, PassSize};
use crate::flags::{self, between, count};
use crate::generation::{Generation, Sampling};
use crate::memory::{Job, Memory, gib};
use crate::model::LanguageModel;
use crate::output::{self, Output, RUN};
use crate::pretrained::{Merge, WEIGHTS};
use crate::record::{Record, RunRecord};
use crate::tokenizer::Coverage;
use crate::training::{Progress, Recipe, Reports, Training};
use crate::{INTERRUPTED, device};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelFlags,
    /// JSONL of "messages", of "prompt" and "completion", or of "text"; or plain text
    data: PathBuf,
    /// The folder to save in. Earlier results there move to a subfolder [default: out/adapter, or out/finetuned]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// The dtype to save a whole model in [default: that in which the base is stored]
    #[arg(long, conflicts_with = "quantize", value_parser = flags::dtype, value_name = "DTYPE")]
    save_dtype: Option<DType>,
    /// Go on with the run in that folder, if it has one. Give the same data and settings
    #[arg(long)]
    resume: bool,
    /// A second file, on which the loss is measured and nothing is learnt
    #[arg(long, value_name = "FILE")]
    validation: Option<PathBuf>,
    /// Or the share of the data to hold out for that, such as 0.1
    #[arg(long, value_parser = between(0.0, 1.0), conflicts_with = "validation", value_name = "SHARE")]
    validation_split: Option<f64>,
    /// Run each block again in the backward pass, which saves most of the activations' memory
    #[arg(long)]
    recompute: bool,
    /// A batch with more tokens goes through the model in parts [default: 4096 on a GPU; on the CPU 1024, or 256
    /// with adapters]
    #[arg(long, value_parser = count(1 << 24), value_name = "TOKENS")]
    pass_tokens: Option<usize>,
    /// Show the model's answer to this, before and after
    #[arg(long, allow_hyphen_values = true)]
    prompt: Option<String>,
    /// The most tokens in that answer
    #[arg(long, default_value_t = 32, value_name = "TOKENS")]
    sample_tokens: usize,
    #[command(flatten)]
    recipe: Recipe,
    #[command(flatten)]
    reports: Reports,
}

pub fn run(args: &Args, world: &World, console: &Console) -> Result<ExitCode> {
    let Args { recipe, reports, .. } = args;
    let adapter = recipe.adapters.adapter.as_deref();
    let out = args.out();
    let earlier = args.earlier_record(console)?;
    let is_resumed = earlier.is_some();
    let mut _output = world.on_rank_0(|| is_resumed.then(|| Output::lock(out)).transpose())?.flatten();

    let date = earlier.as_ref().map_or_else(today, |record| record.date);
    let setup = args.model.open(adapter, date, world, console)?;
    output::check(out, &setup.base, adapter)?;
    reports.check()?;
    args.check_flags(&setup)?;
    let (data, validation) = args.read_data(&setup, world, console)?;
    let run_record = args.run_record(&setup, &data)?;
    if let Some(earlier) = earlier.and_then(|record| record.run) {
        earlier
            .check_same(&run_record)
            .with_context(|| format!("{} can't be resumed, though a new run can start from it", out.display()))?;
    }

    let save_dtype = args.save_dtype.map_or_else(|| setup.base.stored_dtype(), Ok)?;
    let merge = recipe.adapters.merge.then_some(Merge {
        base: &setup.base,
        dtype: save_dtype,
        quantize: setup.quantize,
        quantizes_first: setup.quantize.is_some(),
    });
    if let Some(merge) = merge {
        // Better to learn it before the training.
        Memory::of(&Device::Cpu, args.model.memory, world)?.check_merge(merge.bytes()?)?;
    }
    let mut model = setup.load(None)?;
    recipe.prepare(&mut model, &setup.base)?;
    let pass = args.pass_size(&setup, world);
    args.check_memory(&model, &data, pass, &setup, console)?;
    let steps = recipe.steps(&data);
    let run = if is_resumed { Run::resume(&mut model, out.join(RUN))? } else { recipe.new_run(&model, steps)? };
    let steps_left = steps.saturating_sub(run.step);
    console.note(format_args!("{steps_left} of {steps} steps to take, on {}", counted(data.len(), "sequence")));
    args.show_sample("before", &model, &setup, world, console)?;

    if !is_resumed {
        let record = Record::new(date, setup.tokenizer.is_raw(), Some(run_record));
        _output = world.on_rank_0(|| Output::create(out, &setup.base, &record, console))?;
    }
    let training = Training {
        base: &setup.base,
        data: &data,
        validation: validation.as_ref(),
        recipe,
        pass,
        recompute: args.recompute,
        reports,
        save_dtype,
        out,
        world,
        console,
    };
    if is_resumed && steps_left == 0 {
        console.note("the run had finished already");
    } else if let Progress::InterruptedAfter(step) = training.run(&mut model, run)? {
        console.print(format_args!("stopped after step {step}, and saved in {}; add --resume to go on", out.display()));
        return Ok(INTERRUPTED.into());
    }
    args.show_sample("after", &model, &setup, world, console)?;
    drop(model);
    if let Some(merge) = merge {
        world.on_rank_0(|| merge_unless_done(merge, out))?;
    }
    console.print(format_args!("saved in {}", out.display()));
    Ok(ExitCode::SUCCESS)
}

/// It starts again from the base as that is stored, which `--dtype` may have rounded.
fn merge_unless_done(merge: Merge, out: &Path) -> Result<()> {
    if out.join(WEIGHTS).exists() {
        return Ok(());
    }
    merge.base.save_like(&merge.run(Some(&out.join(RUN)))?, merge.dtype, out)
}

impl Args {
    fn saves_adapters(&self) -> bool {
        self.recipe.adapters.are_trained() && !self.recipe.adapters.merge
    }

    fn check_flags(&self, setup: &Setup) -> Result<()> {
        let is_quantized = setup.base.is_quantized() || setup.quantize.is_some();
        ensure!(!is_quantized || self.recipe.adapters.are_trained(), "quantised weights can't be trained; add --lora");
        ensure!(self.save_dtype.is_none() || !self.saves_adapters(), "--save-dtype is for a whole model; add --merge");
        Ok(())
    }

    fn out(&self) -> &Path {
        self.out.as_deref().unwrap_or(Path::new(if self.saves_adapters() { "out/adapter" } else { "out/finetuned" }))
    }

    /// That of the run to go on with.
    fn earlier_record(&self, console: &Console) -> Result<Option<Record>> {
        let has_run = Run::exists(self.out().join(RUN));
        if self.resume && !has_run {
            console.note(format_args!("{} has no run to resume, so this is a new one", self.out().display()));
        }
        (self.resume && has_run).then(|| Record::read(self.out())).transpose()
    }

    /// The data to train on, and any to validate with.
    fn read_data(&self, setup: &Setup, world: &World, console: &Console) -> Result<(Dataset, Option<Dataset>)> {
        let length = self.recipe.length;
        let tokenizer = &setup.tokenizer;
        let encoder = Encoder { tokenizer, coverage: Coverage::Generated, chat_length: length, text_length: length };
        let read = |path| data::prepare(path, encoder, console);
        let mut data = read(&self.data)?;
        let crc32 = f64::from(data.crc32());
        ensure!(world.sum([crc32])? == [crc32 * world.size() as f64], "the ranks have different data");
        let validation = match self.validation_split.filter(|&share| share > 0.0) {
            Some(share) => Some(data.hold_out(share)?),
            None => self.validation.as_deref().map(read).transpose()?,
        };
        Ok((data, validation))
    }

    fn run_record(&self, setup: &Setup, data: &Dataset) -> Result<RunRecord> {
        let mut flags: Map<_, _> = serde_json::from_value(serde_json::to_value(&self.recipe)?)?;
        flags.insert("dtype".into(), setup.dtype()?.as_str().into());
        flags.insert("quantize".into(), serde_json::to_value(setup.quantize)?);
        flags.insert("validation-split".into(), self.validation_split.into());
        Ok(RunRecord { flags, config_crc32: setup.base.config_crc32(), data_crc32: data.crc32() })
    }

    fn pass_size(&self, setup: &Setup, world: &World) -> PassSize {
        let default_tokens = PassSize::default_tokens(&setup.device, self.recipe.adapters.are_trained());
        PassSize {
            sequences: self.recipe.batch.div_ceil(world.size()),
            tokens: self.pass_tokens.unwrap_or(default_tokens),
        }
    }

    fn check_memory(
        &self,
        model: &LanguageModel,
        data: &Dataset,
        pass: PassSize,
        setup: &Setup,
        console: &Console,
    ) -> Result<()> {
        let trainable = model.trainable_variables().iter().map(|variable| variable.elem_count()).sum();
        let dtype = model.dtype();
        let length = data.totals().longest - 1;
        let job = Job {
            weights: setup.base.weights(setup.quantize)?,
            dtype,
            trainable,
            length,
            pass,
            recompute: self.recompute,
            device: model.device(),
        };
        setup.memory.check_training(&job)?;
        console.note(format_args!(
            "training {trainable} of {} parameters in {} on {}, in about {}",
            model.parameter_count(),
            dtype.as_str(),
            device::describe(model.device()),
            gib(job.bytes())
        ));
        Ok(())
    }

    fn show_sample(
        &self,
        when: &str,
        model: &LanguageModel,
        setup: &Setup,
        world: &World,
        console: &Console,
    ) -> Result<()> {
        let Some(prompt) = self.prompt.as_ref().filter(|_| self.sample_tokens > 0 && world.rank() == 0) else {
            return Ok(());
        };
        let prompt = setup.tokenizer.encode_prompt(None, prompt)?;
        let generation = Generation { prompt: &prompt, max_tokens: self.sample_tokens, sampling: Sampling::default() };
        let mut answer = String::new();
        generation.run(model, &setup.tokenizer, |text| {
            answer.push_str(text);
            Ok(())
        })?;
        console.print(format_args!("{when}: {answer:?}"));
        Ok(())
    }
}
